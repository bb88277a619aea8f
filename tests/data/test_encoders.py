import datetime as dt
import decimal
import uuid
import warnings
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from jaxdl.data import (
    DatePart,
    Hash,
    Index,
    OneHot,
    PassThrough,
    Standardize,
    Table,
    UnseenValues,
    UnseenValuesWarning,
    Vectorizer,
)
from jaxdl.data.reading import chunks, frames, hashing
from jaxdl.data.vectorizing import categorical


def fitted(encoder, values, **options):
    return Vectorizer({"x": encoder}).fit(Table({"c": values}, **options))


def encode(vec, values, **options):
    return vec.transform(Table({"c": values}, **options)).features["x"]


def encoded(encoder, values, **options):
    return encode(fitted(encoder, values, **options), values, **options)


def chunks_of(monkeypatch, rows):
    for module in (chunks, frames):
        monkeypatch.setattr(module, "CHUNK_ROWS", rows)


def test_index_ranks_by_count_then_text_and_keeps_row_0_for_the_unknown():
    vec = fitted(Index("c", unseen="ignore"), list("dbbccaaa"))
    assert (vec.vocabulary("x"), vec.size("x")) == (("a", "b", "c", "d"), 5)
    ids = encode(vec, ["d", "new", "a"])
    assert (ids.tolist(), ids.dtype) == ([4, 0, 1], np.int32)


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"min_count": 2}, "abc"), ({"max_size": 2}, "ab"), ({"min_count": 3, "max_size": 2}, "a")],
)
def test_index_leaves_out_rare_values(options, kept):
    vec = fitted(Index("c", **options), list("dbbccaaa"))
    assert (vec.vocabulary("x"), vec.size("x")) == (tuple(kept), len(kept) + 1)


@pytest.mark.parametrize("rows", [1, 2, 3, 100])
@pytest.mark.parametrize("text", [None, "c\n{}\n", "c,other\n{},x\n"])
def test_na_007_7_a_long_id_and_blank_are_five_values(rows, text, tmp_path, monkeypatch):
    chunks_of(monkeypatch, rows)
    values = ["NA", "007", "7", "", "9007199254740993"]
    table = {"c": values}
    if text:
        table = tmp_path / "ids.csv"
        table.write_text(text.format((",x\n" if "other" in text else "\n").join(values)))
    vec = Vectorizer({"x": Index("c")}).fit(table)
    assert sorted(vec.vocabulary("x")) == sorted(values)
    assert [vec.vocabulary("x")[i - 1] for i in vec.transform(table).features["x"]] == values


@pytest.mark.parametrize("encoder", [Index("c"), Hash("c", 1 << 30), OneHot("c")])
@pytest.mark.parametrize(
    "values",
    [
        [7, -3, None, 16_000_000],
        pd.Series([7, -3, None, 16_000_000]),
        pd.Series([7, -3, None, 16_000_000], dtype="Int64"),
        pd.Series([7, -3, None, 16_000_000], dtype="category"),
        pd.Series(["7", -3.0, pd.NA, 16_000_000], dtype=object),
        np.array([7, -3, np.nan, 16_000_000], np.float32),
        ["7.0", "-3.00", "", "16000000.0"],
        [" 7 ", "-3\t", "  ", "16000000\N{NO-BREAK SPACE}"],
        [decimal.Decimal("7.00"), decimal.Decimal(-3), None, decimal.Decimal(16_000_000)],
        pl.Series(["7", "-3", None, "16000000"], dtype=pl.Categorical).to_arrow(),
    ],
)
def test_an_id_gets_one_row_whatever_its_type(encoder, values):
    text = ["7", "-3", None, "16000000"]
    vec = fitted(encoder, text)
    assert len(np.unique(encode(vec, text), axis=0)) == 4
    np.testing.assert_array_equal(encode(vec, values), encode(vec, text))


@settings(max_examples=25)
@given(st.lists(st.integers(-(2**70), 2**70) | st.integers(2**53, 2**53 + 9), min_size=1))
def test_integer_ids_of_any_size_stay_apart(ids):
    vec = fitted(Index("c"), ids)
    assert set(vec.vocabulary("x")) == set(map(str, ids))
    np.testing.assert_array_equal(encode(vec, ids), encode(vec, list(map(str, ids))))


@pytest.mark.parametrize(
    "values",
    [
        [1.0, 2.0**53],
        np.array([1, 2**24], np.float32),
        ["1", "9007199254740992.0"],
        ["1", "1.23457E+15"],
        ["1", "1e+16"],
        [1.0, np.inf],
    ],
)
def test_an_id_that_a_float_may_have_rounded_is_refused(values):
    with pytest.raises(ValueError, match=r"'c' holds .* in row 1 .* may have lost digits"):
        fitted(Index("c"), values)


def test_categories_ignore_only_what_is_not_meant():
    values = ["Zu\u0308rich", "Zürich", "zürich", "TRUE", "true", "1e5", "1.10", "1.1", "007.0"]
    assert fitted(OneHot("c"), values).vocabulary("x") == (
        *("1.1", "1.10", "007.0", "1e5", "Zürich", "true", "zürich"),
    )
    assert encode(fitted(Index("c"), [True, False, True]), ["False", "TRUE"]).tolist() == [2, 1]
    assert fitted(Index("c"), [dt.date(2024, 1, 2)]).vocabulary("x") == ("2024-01-02",)
    assert fitted(Index("c"), ["?", "", "a"], missing="?").vocabulary("x") == ("", "a")


def test_typed_ids_are_spelled_as_in_a_file():
    key = "00000000-0000-0000-0000-00000000002a"
    assert fitted(Index("c"), [uuid.UUID(key), None]).vocabulary("x") == ("", key)
    assert fitted(Index("c"), pa.array([0, 10], pa.decimal128(38, 10))).vocabulary("x") == (
        "0",
        "10",
    )


def split_mix(x):
    x = (x % 2**64 ^ x % 2**64 >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


@settings(max_examples=30)
@given(st.lists(st.text("ab\0é😀", max_size=30), min_size=1), st.integers(1, 2**31 - 2))
def test_hash_is_the_documented_function_for_ever(values, buckets):
    step = 0x9E3779B97F4A7C15
    assert split_mix(step) == 0xE220A8397B1DCDAF  # SplitMix64's first output from the seed 0

    def fingerprint(data):
        words = [int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data) or 1, 8)]
        return split_mix(len(data) + sum(split_mix(w + i * step) for i, w in enumerate(words, 1)))

    expected = [fingerprint(value.encode()) % buckets for value in values]
    assert encoded(Hash("c", buckets), values).tolist() == expected


def test_values_with_one_fingerprint_keep_their_own_rows(monkeypatch):
    real = hashing.fingerprints
    monkeypatch.setattr(hashing, "fingerprints", lambda text: real(text) % 2)
    vec = fitted(Index("c", unseen="ignore"), list("abcdefg"))
    assert encode(vec, list("gxfedycbaz")).tolist() == [7, 0, 6, 5, 4, 0, 3, 2, 1, 0]


@pytest.mark.parametrize("buckets", [4096, 5000, 2**16])
def test_hash_spreads_consecutive_ids_as_chance_would(buckets):
    ids = encoded(Hash("c", buckets), np.arange(buckets))
    assert 0 <= ids.min() < ids.max() < buckets
    assert len(np.unique(ids)) / buckets > 1 - 1 / np.e - 0.02


@settings(max_examples=20)
@given(st.lists(st.integers(-12, 12), min_size=1))
def test_one_hot_agrees_with_scikit_learn(values):
    expected = OneHotEncoder(sparse_output=False).fit_transform(np.array(values)[:, None])
    np.testing.assert_array_equal(encoded(OneHot("c"), values), expected)


def test_one_hot_refuses_a_million_values_from_the_first_chunk():
    ids = np.arange(1_000_000, dtype=np.float64)
    ids[chunks.CHUNK_ROWS] = np.inf  # reading on would give another error
    with pytest.raises(ValueError, match=r"more than 1,000 values.*Index\('c'\).*Embedding"):
        fitted(OneHot("c"), ids)
    with pytest.raises(ValueError, match="more than 1,000 values"):
        fitted(OneHot("c", min_count=2), np.arange(4000) // 2)
    assert fitted(OneHot("c", max_size=1500), np.arange(4000)).size("x") == 1500


def test_counting_stops_at_its_limit(monkeypatch):
    encoder = Index("c", max_size=2)
    monkeypatch.setattr(categorical, "MOST_COUNTED", 10)
    with pytest.raises(ValueError, match=r"more than 10 values. Use Hash\('c'"):
        fitted(encoder, np.arange(11))


def test_unseen_values_are_reported():
    vec = fitted(OneHot("c"), ["a", "b"])
    with pytest.warns(UnseenValuesWarning, match=r"'c' in 3 of 4 rows \('x', 'y'\)") as caught:
        assert encode(vec, ["x", "b", "y", "x"]).tolist() == [[0, 0], [0, 1], [0, 0], [0, 0]]
    assert caught[0].filename == __file__
    assert vec.unseen({"c": ["x", "b", "y", "x"]}) == {
        "c": UnseenValues(rows=3, total=4, examples=("x", "y"))
    }
    assert vec.unseen({"c": ["a"]}) == {}

    strict = fitted(Index("c", unseen="error"), ["a", "b"])
    with pytest.raises(ValueError, match=r"'c' holds 'x' in row 1 .* not seen"):
        encode(strict, ["a", "x"])
    assert strict.unseen({"c": ["a", "x"]})["c"].share == 0.5


def test_values_that_were_left_out_on_purpose_cause_no_warning():
    values = ["a"] * 95 + list("vwxyz")
    vec = fitted(Index("c", min_count=2), values)
    with warnings.catch_warnings(action="error"):
        assert encode(vec, values[50:]).tolist() == [1] * 45 + [0] * 5
    with pytest.warns(UnseenValuesWarning):
        encode(vec, ["a", "new"] * 50)


@settings(max_examples=25)
@given(st.lists(st.none() | st.integers(-9999, 9999), max_size=30), st.integers(1, 9))
def test_standardize_agrees_with_scikit_learn_whatever_the_chunks(values, rows):
    values = np.array([*values, 1], float) / 8
    expected = np.nan_to_num(StandardScaler().fit_transform(values[:, None]))
    with pytest.MonkeyPatch.context() as monkeypatch:
        chunks_of(monkeypatch, rows)
        np.testing.assert_allclose(encoded(Standardize("c"), values), expected, atol=1e-5)


def test_standardize_keeps_its_precision_far_from_zero():
    assert encoded(Standardize("c"), [1e15 - 1, 1e15 + 1] * 4).ravel().tolist() == [-1, 1] * 4
    assert encode(fitted(Standardize("c"), [0.1] * 7), [0.1, 1.1]).ravel().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("encoder", "expected"),
    [
        (Standardize("c"), [[-1], [0], [1]]),
        (Standardize("c", missing="indicator"), [[-1, 0], [0, 1], [1, 0]]),
        (Standardize("c", missing=0), [[-1], [-2], [1]]),
        (PassThrough("c", missing=-1), [[2], [-1], [6]]),
    ],
)
@pytest.mark.parametrize("absent", [None, "", " NA", "nan", "#N/A", "?", -999, "-999.0"])
def test_missing_numbers_get_the_stated_treatment(encoder, expected, absent):
    assert encoded(encoder, [2, absent, 6], missing=["?", -999]).tolist() == expected


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_marks_for_no_value_hold_in_every_float_type(dtype):
    values, marks = np.array([-99.9, 2, -88.8], dtype), np.array([-99.9, -88.8])
    assert encoded(PassThrough("c", missing=0), values, missing=marks).ravel().tolist() == [0, 2, 0]


@pytest.mark.parametrize(
    "convert",
    [
        list,
        pd.to_datetime,
        lambda days: pd.to_datetime(days, utc=True),
        lambda days: pa.array(days).cast(pa.date32()),
        lambda days: [f"{day} 00:00:00" for day in days],
    ],
)
def test_a_date_that_means_no_value_does_so_in_every_type(convert):
    encoder = DatePart("c", "month", timezone="UTC", missing="zeros")
    x = encoded(encoder, convert(["1900-01-01", "2024-03-01"]), missing=["?", "1900-01-01"])
    assert np.argwhere(x).tolist() == [[1, 2]]


def test_the_ends_of_the_calendar_can_be_read_on_any_clock():
    ends = ["0001-01-01T00:00Z", "9999-12-31T23:59Z"]
    assert [parts[1] for parts in date_parts(ends, "Etc/GMT+5")] == [19, 18]
    assert [parts[1] for parts in date_parts(ends, "Etc/GMT-9")] == [9, 8]


def test_text_is_read_as_numbers():
    values = ["1e3", " +2.5 ", "\N{MINUS SIGN}.5", "TRUE", "no", "7."]
    assert encoded("c", values).ravel().tolist() == [1000, 2.5, -0.5, 1, 0, 7]
    marks = {"decimal": ",", "thousands": "."}
    assert encoded("c", ["1.234", "0,5"], **marks).ravel().tolist() == [1234, 0.5]
    assert encoded("c", [decimal.Decimal("1.250")], **marks).item() == 1.25


@pytest.mark.parametrize(
    ("encoder", "values", "options", "message"),
    [
        ("c", [1, None], {}, "holds None in row 1 .*no value.*missing=0"),
        (Standardize("c", missing="error"), [1, np.nan], {}, "in row 1 .*no value"),
        (Standardize("c"), [None, None], {}, "has no values"),
        ("c", [1, np.inf], {}, "holds inf in row 1 .*not finite"),
        ("c", ["1", "1e39"], {}, "holds '1e39' in row 1 .*not finite"),
        ("c", ["1", "?"], {}, r"holds '\?' in row 1 .*missing=\['\?'\]"),
        ("c", ["1", "(5)"], {}, "no word or brackets"),
        ("c", ["1,234"], {}, "decimal=','\\) or .*thousands=','"),
        ("c", ["1.5"], {"decimal": ","}, "holds '1.5' in row 0"),
        ("c", ["12,34"], {"thousands": ","}, "holds '12,34' in row 0"),
        ("c", pa.array([dt.date(2024, 1, 1)]), {}, "not a number. Use DatePart"),
        (Index("c"), [None, [1]], {}, r"holds \[1\] in row 1 .*not a category"),
        (Index("c", min_count=2), [1, 2], {}, "no value comes min_count=2 times"),
        (DatePart("c", "month"), ["2024-02-30"], {}, "'2024-02-30' in row 0 .*not a date"),
        (DatePart("c", "month"), ["30/02/2024"], {"date_format": "%d/%m/%Y"}, "not a date in"),
        (DatePart("c", "month"), ["01/02/2024"], {}, "'%d/%m/%Y'. or .*='%m/%d/%Y'"),
        (DatePart("c", "month"), [1701011230000], {}, "not a date"),
        (DatePart("c", "month"), [45293], {}, "date_format='spreadsheet'"),
        (DatePart("c", "month"), ["2024-01-01", ""], {}, "row 1 .*missing='zeros'"),
        (DatePart("c", "hour"), ["2024-01-01T10:00Z"], {}, "timezone='UTC'"),
        (DatePart("c", "hour"), ["2024-01-01", "2024-01-01T10:00+01:00"], {}, "row 1 .*timezone="),
        (DatePart("c", "hour"), [dt.time(9)], {}, "not a date"),
    ],
)
def test_a_bad_cell_is_named(encoder, values, options, message):
    with pytest.raises(ValueError, match=message):
        encoded(encoder, values, **options)


def date_parts(values, timezone=None, **options):
    parts = [DatePart("c", part, timezone=timezone) for part in ("weekday", "hour", "month")]
    working_day = DatePart("c", "working_day", timezone=timezone)
    x = encoded([*parts, working_day], values, **options)
    assert (x[:, :43].sum(1) == 3).all()
    return [(r[:7].argmax(), r[7:31].argmax(), r[31:43].argmax() + 1, r[43]) for r in x]


@settings(max_examples=20)
@given(st.lists(st.datetimes(dt.datetime(1925, 1, 1), dt.datetime(2200, 1, 1)), min_size=1))
def test_date_parts_agree_with_the_standard_library(times):
    def parts(times):
        return [(t.weekday(), t.hour, t.month, t.weekday() < 5) for t in times]

    assert date_parts(pa.array(times)) == parts(times)
    assert date_parts([t.isoformat() for t in times], "Asia/Tokyo") == parts(times)
    day_first = "%d/%m/%Y %H:%M"
    assert date_parts([t.strftime(day_first) for t in times], date_format=day_first) == parts(times)

    moments = [t.replace(tzinfo=dt.UTC) for t in times]
    local = parts(t.astimezone(zoneinfo.ZoneInfo("America/New_York")) for t in moments)
    assert date_parts(pa.array(moments), "America/New_York") == local
    assert date_parts([t.isoformat() for t in moments], "America/New_York") == local


@pytest.mark.parametrize(
    ("value", "date_format"),
    [
        (45293.375, "spreadsheet"),
        (1704186000, "unix"),
        (2024010209, {"c": "%Y%m%d%H"}),
        ("2024-01-02 09:00:00.123456789", None),
        ("2024-01-02T10:00:00+01:00", "%d.%m.%Y"),
    ],
)
def test_other_spellings_of_a_tuesday_morning(value, date_format):
    assert date_parts([value], "UTC", date_format=date_format) == [(1, 9, 1, 1)]


def test_the_first_time_object_does_not_decide_for_the_others():
    times = [dt.date(2024, 1, 2), dt.datetime(2024, 1, 2, 9), pd.Timestamp("2024-01-02T09Z")]
    for rows in (slice(2), slice(1, 3)):
        for values in (times[rows], pd.Series(times[rows], dtype=object)):
            assert [parts[1] for parts in date_parts(values, "Europe/Oslo")] == [0, 9, 10][rows]


def test_holidays_and_missing_dates():
    days = pa.array([dt.date(2024, 12, day) for day in (24, 25, 26, 28)] + [None])
    holidays = ["2024-12-25", dt.date(2024, 12, 26)]
    encoder = DatePart("c", "working_day", holidays=holidays, missing="zeros")
    assert encoded(encoder, days).ravel().tolist() == [1, 0, 0, 0, 0]
    assert encoded(DatePart("c", "hour", missing="zeros"), [None]).sum() == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Index(["a", "b"]), "name of one column"),
        (lambda: Index("c", min_count=0), "min_count must be an int"),
        (lambda: Index("c", min_count=2, unseen="error"), "would refuse"),
        (lambda: OneHot("c", max_size=10**6), "from 1 to 10,000"),
        (lambda: Hash("c", 2**31), "buckets must be an int"),
        (lambda: Standardize("c", missing="median"), "'mean', 'indicator', 'error' or a number"),
        (lambda: DatePart("c", "week"), "'weekday', 'hour', 'month', 'working_day'"),
        (lambda: DatePart("c", "hour", timezone="Europe/Olso"), "Did you mean 'Europe/Oslo'"),
        (lambda: DatePart("c", "working_day", holidays="2024-12-25"), "a list of dates"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
