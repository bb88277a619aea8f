"""Files and cells as people save them."""

import datetime as dt
import json
import subprocess
import sys
import uuid

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdl.data import Classes, DatePart, Hash, Index, OneHot, Table, Vectorizer
from jaxdl.data.reading import csv_files, csv_layout, csv_quotes
from tests.data.test_encoders import chunks_of, date_parts, encode, encoded, fitted
from tests.data.test_sources import CLEAN, HEADER, ROWS, arrow, assert_clean, frame


def cells(table, column="c"):
    vec = Vectorizer({"x": Index(column, fold=False)}).fit(table)
    return [vec.vocabulary("x")[i - 1] for i in vec.transform(table).features["x"]]


def test_a_workbook_with_a_title_totals_and_another_sheet(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "rows.xlsx"
    sheet = book.create_sheet("Clicks")
    rows = frame(parse_dates=["day"]).astype(object).where(frame().notna(), None)
    for row in (["Clicks; by city"], [], list(rows), *rows.to_numpy().tolist(), ["Total"]):
        sheet.append(row)
    book.active.append(["Notes"])
    book.save(path)
    with pytest.raises(ValueError, match="no column 'user_id'.*sheet="):
        assert_clean(path)
    with pytest.raises(ValueError, match="no sheet 'clicks'. It has: Sheet, Clicks"):
        assert_clean(Table(path, sheet="clicks"))
    with pytest.raises(ValueError, match=r"\(line 7\).*skip_footer=1"):
        assert_clean(Table(path, sheet="Clicks"))
    assert_clean(Table(path, sheet="Clicks", skip_footer=1))
    assert_clean(Table(path, sheet="Clicks", skip_footer=1, decimal=","))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.ndjson.gz"])
def test_json_lines(name, tmp_path):
    frame().to_json(tmp_path / name, orient="records", lines=True)
    assert_clean(tmp_path / name)


def test_json_lines_may_mix_types_and_leave_keys_out(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"d": 1}\n{"c": 7}\n\n{"c": "7"}\n{"c": 123456789012345678901}\n')
    assert cells(path) == ["", "7", "7", "123456789012345678901"]
    with pytest.raises(ValueError, match="'d' holds None in line 2 of"):
        Vectorizer({"x": "d"}).fit(path).transform(path)
    path.write_text(json.dumps([{"c": 1}]))
    with pytest.raises(ValueError, match="Line 1 .*not one whole JSON object.*lines=True"):
        cells(path)


def test_feather(tmp_path):
    path = tmp_path / "rows.feather"
    pyarrow.feather.write_feather(arrow().select([4, 2, 0, 3, 1]), path, chunksize=2)
    assert_clean(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="not a whole Feather file"):
        assert_clean(path)


def test_a_pattern_takes_files_in_order_with_their_partitions(tmp_path):
    for number, row in enumerate(ROWS):
        (tmp_path / f"n={number}").mkdir()
        (tmp_path / f"n={number}" / "part.txt").write_text(HEADER + row)
        (tmp_path / f"n={number}" / "notes.pdf").write_text("no data")
    assert_clean(tmp_path / "*" / "*.txt")
    assert cells(f"{tmp_path}/**/part.*", "n") == ["0", "1", "2"]


def test_periods_and_intervals_are_what_they_print(tmp_path):
    months = pd.DataFrame({"c": pd.PeriodIndex(["2024-01", None, "2024-03"], freq="M")})
    months.to_parquet(tmp_path / "rows.parquet")
    months.to_feather(tmp_path / "rows.feather")
    for table in (months, months.astype("category"), *tmp_path.iterdir()):
        assert cells(table) == ["2024-01", "", "2024-03"]
    x = encoded(DatePart("c", "month", missing="zeros"), months["c"])
    assert np.argwhere(x).tolist() == [[0, 0], [2, 2]]
    for ages in (pd.cut([1, 50, 200], [0, 18, 65]), pd.qcut([0.5, 2, 7], 2)):
        table = pd.DataFrame({"c": ages})
        table.to_csv(tmp_path / "ages.csv")
        assert cells(table) == cells(tmp_path / "ages.csv")
    assert cells(pd.DataFrame({"c": pd.cut([1, 50], [0, 18, 65])})) == ["(0, 18]", "(18, 65]"]


@pytest.mark.slow
def test_a_period_is_read_where_pandas_has_not_been_used(tmp_path):
    pd.DataFrame({"c": pd.PeriodIndex(["2024-01"], freq="M")}).to_parquet(tmp_path / "a.parquet")
    code = f"import sys; sys.path[:0] = {sys.path}; from jaxdl.data import *; "
    code += "print(Vectorizer({'x': Index('c')}).fit('a.parquet').vocabulary('x'))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"('2024-01',)\n"


def test_parquet_types_that_arrow_takes_for_bytes(tmp_path):
    key, path = uuid.UUID(int=42), tmp_path / "rows.parquet"
    columns = f"""'{key}'::UUID AS c, '"a"'::JSON AS j, {{'b': 1}} AS a, 2 AS "a.b" """
    duckdb.sql(f"SELECT {columns}").write_parquet(str(path))
    assert [cells(path, name) for name in ("c", "j", "a.b")] == [[str(key)], ['"a"'], ["2"]]


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.text(' a,§"\n\r', max_size=5), min_size=2, max_size=2), min_size=1),
    st.sampled_from([",", ", ", "§"]),
    st.integers(1, 40),
)
def test_quoted_cells_survive_any_cut_into_blocks(tmp_path_factory, rows, between, size):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    quoted = [['"' + cell.replace('"', '""') + '"' for cell in row] for row in rows]
    lines = [between.join(row) for row in (["n", "b", "c"], *(["1", *row] for row in quoted))]
    path.write_bytes("\r\n".join(lines).encode())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(csv_files, "_BLOCK", size)
        monkeypatch.setattr(csv_files, "_BLOCK_PER_COLUMN", 0)
        assert cells(Table(path, sep=between[0])) == [row[1].strip() for row in rows]


def test_rows_keep_their_order_whether_or_not_they_end_in_a_separator(tmp_path):
    (tmp_path / "a.csv").write_text('n,c,\n1,a,\n\n2,"b\nb"\n,\n3,c,\n4,d\r\n5,5" e,\n')
    assert cells(tmp_path / "a.csv") == ["a", "b\nb", "c", "d", '5" e']


@pytest.mark.parametrize("row", [0, 1])
def test_a_very_long_cell_is_read_and_a_longer_one_refused(row, tmp_path, monkeypatch):
    path, notes = tmp_path / "rows.csv", ["short", "short"]
    notes[row] = '"' + ("x" * 99_999 + "\n") * 30 + '"'
    path.write_text("note,c\n" + "".join(f"{note},{n}\n" for n, note in enumerate(notes)))
    assert cells(path) == ["0", "1"]
    monkeypatch.setattr(csv_quotes, "LONGEST_ROW", 1 << 20)
    with pytest.raises(ValueError, match=f"row {row + 1}.*too long: a row may have 1,048,576"):
        cells(path)


def test_wide_files_are_read_up_to_a_limit(tmp_path):
    path = tmp_path / "wide.csv"
    path.write_text(",".join(f"c{n}" for n in range(10_000)) + "\n" + "1," * 9_999 + "2\n")
    assert cells(path, "c9999") == ["2"]
    path.write_text("c" + ",d" * csv_layout.MOST_COLUMNS)
    with pytest.raises(ValueError, match="50,001 columns, and at most 50,000"):
        cells(path)
    path.write_text("c," + "d" * 2 * csv_layout.LONGEST_HEADER + "\n" + CLEAN)
    with pytest.raises(ValueError, match="too long: a header may have 4,194,304.*skip=1"):
        cells(path)
    assert_clean(Table(path, skip=1))


@pytest.mark.parametrize(
    "style",
    ["%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%B %d, %Y"],
)
@pytest.mark.parametrize("clock", ["", " %H:%M", " %I:%M:%S %p"])
def test_the_only_format_that_fits_is_found_and_kept(style, clock, tmp_path):
    times = [dt.datetime(2024, 5, 2, 0, 30), dt.datetime(2024, 1, 15, 12), dt.datetime(2023, 3, 1)]
    texts = [time.strftime(style + clock) for time in times]
    fitted([DatePart("c", "day"), DatePart("c", "month")], texts).save(tmp_path)
    vec = Vectorizer.load(tmp_path)
    for text, time in zip(texts, times, strict=True):
        for cell in (text, time.isoformat()):
            assert np.flatnonzero(encode(vec, [cell])).tolist() == [time.day - 1, 30 + time.month]
    if clock:
        assert [parts[1] for parts in date_parts(texts)] == [0, 12, 0]


def test_the_whole_column_decides_between_day_and_month(monkeypatch):
    chunks_of(monkeypatch, 1)
    month = DatePart("c", "month")
    vec = fitted(month, ["01/02/2024", "2024-05-05", "13/03/2024", "04/01/2024"])
    assert encode(vec, ["01/02/2024"]).argmax() == 1
    assert encode(vec, ["01/02/2024"], date_format="%m/%d/%Y").argmax() == 0
    with pytest.raises(ValueError, match="'01/13/2024' .*not a date in the format '%d/%m/%Y'"):
        encode(vec, ["01/13/2024"])
    with pytest.raises(ValueError, match="'01/02/2024' in row 0 .*two ways"):
        fitted(month, ["01/02/2024", "03/04/2024"])
    with pytest.raises(ValueError, match="one format in some rows and in another in others"):
        fitted(month, ["13/02/2024", "02/13/2024"])
    with pytest.raises(ValueError, match="date_format='%d/%m/%y'"):
        fitted(month, ["15/01/24"])
    told = fitted(month, ["01/02/2024"], date_format="%d/%m/%Y")
    assert encode(told, ["01/03/2024"]).argmax() == 2


def test_the_hour_of_dates_alone_is_warned_of():
    with pytest.warns(UserWarning, match="'c' has only dates, so its hour is midnight"):
        fitted(DatePart("c", "hour"), ["2024-01-01", "2024-01-02"])


def test_the_day_of_months_alone_is_warned_of_and_not_inferred():
    months = ["01/2024", "02/2024"]
    with pytest.warns(UserWarning, match="'c' has only months, so its weekday"):
        fitted(DatePart("c", "weekday"), months)
    assert "[DatePart('c', 'month', missing='zeros')]" in repr(Vectorizer.infer({"c": months}))


@pytest.mark.parametrize("style", ["%A, %B %d, %Y", "%a, %d %b %Y", "%d%b%Y", "%d/%b/%Y"])
def test_dates_as_spreadsheets_mail_and_logs_write_them(style):
    text = dt.datetime(2024, 2, 3, 17).strftime(f"{style} %H:%M")
    x = encoded([DatePart("c", "day"), DatePart("c", "month"), DatePart("c", "hour")], [text])
    assert np.flatnonzero(x).tolist() == [2, 31 + 1, 43 + 17]


def test_a_letter_is_a_flag_only_among_flags():
    rain = ["0.3", "T", "1.2"]
    with pytest.raises(ValueError, match=r"'T' in row 1 .*missing=\['T'\]"):
        encoded("c", rain)
    assert Vectorizer.infer({"c": ["N", "F"]}).feature_names("features") == ["c=F", "c=N"]


@pytest.mark.parametrize("kind", ["parquet", "ipc"])
def test_a_type_that_arrow_lacks_is_read_by_the_librarys_own_scan(kind, tmp_path):
    path = tmp_path / f"rows.{kind}"
    getattr(pl.DataFrame({"c": pl.Series([2**100], dtype=pl.Int128)}), f"write_{kind}")(path)
    with pytest.raises(ValueError, match="does not know a type.*scan_parquet"):
        cells(path)
    assert cells(getattr(pl, f"scan_{kind}")(path)) == [str(2**100)]


def test_flags_and_symbols():
    for flags in (["Y", "n", "yes", "0"], ["T", "f", "1", "False"]):
        assert encoded("c", flags).ravel().tolist() == [1, 0, 1, 0]
    with pytest.raises(ValueError, match="no word or brackets"):
        encoded("c", ["5k"])
    values = ["$1,250.50", "-$2", "$-3", "12%", "50 %", "4"]
    found = encoded("c", values, symbols=["$", "%"], thousands=",").ravel()
    np.testing.assert_allclose(found, [1250.5, -2, -3, 0.12, 0.5, 4])
    for value, symbol in (("$1250.50", r"\$"), ("12%", "%"), ("3 kg", "kg"), ("5 €", "€")):
        with pytest.raises(ValueError, match=rf"symbols=\['{symbol}'\]"):
            encoded("c", [value])
    with pytest.raises(ValueError, match=r"'1\$2'"):
        encoded("c", ["1$2"], symbols="$")
    with pytest.raises(ValueError, match="the sign in front"):
        encoded("c", ["5-"])
    with pytest.raises(ValueError, match="no digit or minus"):
        encoded("c", ["5-"], symbols="-")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoder", [Index("c"), OneHot("c"), Classes("c")])
def test_true_and_one_are_one_category(encoder):
    for known, served in (([True, False], [1, 0]), ([1, 0], ["True", "false"])):
        vec = fitted(encoder, known)
        np.testing.assert_array_equal(encode(vec, served), encode(vec, known))
        assert vec.extend({"c": served}) == vec
    assert fitted(Index("c"), [0, 1, 2]).unseen({"c": [True]})["c"].examples == ("true",)


@pytest.mark.filterwarnings("error")
def test_spellings_of_one_word_are_warned_of_and_can_be_folded():
    values = ["Paris", "PARIS", "Paris.", "New  York", "new york", "C++", "C", "...", "ÉVRY"]
    with pytest.warns(UserWarning, match=r"'Paris', 'Paris.' as separate.*OneHot\('c', fold=True"):
        assert fitted(OneHot("c"), values[:3]).size("x") == 3
    assert fitted(OneHot("c", fold=False), values).size("x") == 9
    vec = fitted(OneHot("c", fold=True), values)
    assert vec.vocabulary("x") == ("...", "c", "c++", "new york", "paris", "évry")
    assert encode(vec, ["pAris!"]).argmax() == 4
    assert encode(vec, ["\uff30aris"]).argmax() == 4  # in full width
    assert fitted(OneHot("c", fold=True), ["Straße", "STRASSE"]).vocabulary("x") == ("strasse",)
    assert len(set(encoded(Hash("c", 10**6, fold=True), values[:3]))) == 1
    assert encoded(Classes("c", names=["Yes", "No"], fold=True), ["NO.", "yes"]).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("encoder", "values", "advice"),
    [
        ("c", ["Paris", "Oslo"], "use OneHot"),
        ("c", [["a", "b"], ["c", "d"]], "Use Tags"),
        ("c", [[1, 2], [3]], "use Tags"),
        ("c", ["2024-01-15"], "use DatePart"),
        (OneHot("c"), [["a"], []], "use Tags"),
    ],
)
def test_the_advice_names_the_right_encoder(encoder, values, advice):
    with pytest.raises(ValueError, match=advice) as raised:
        fitted(encoder, values)
    assert "missing=" not in str(raised.value)


def test_extension_types_are_read_as_what_they_hold():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(2))
    assert encoded("c", tensors).tolist() == [[1, 0], [0, 1]]
