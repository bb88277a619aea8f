import bz2
import csv
import gzip
import io
import lzma
import zipfile

import duckdb
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdl.data import DatePart, Index, PassThrough, Table, Vectorizer
from jaxdl.data.tables import is_table
from tests.helpers import sweep

CLEAN = """\
user_id,city,day,price,click
11,Zürich,2024-01-02,1234.5,1
22,New York,2024-03-15,0.25,0
11,Zürich,2024-07-06,,1
"""
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
BODY = "".join(ROWS)
SEMICOLONS = CLEAN.replace(",", ";")
VECTORIZER = Vectorizer(
    {
        "user": Index("user_id"),
        "city": Index("city"),
        "day": DatePart("day", "weekday"),
        "price": PassThrough("price", missing=-1),
    },
    {"click": "click"},
)


def assert_clean(table):
    vec = VECTORIZER.fit(table)
    data = vec.transform(table)
    assert (vec.vocabulary("user"), vec.vocabulary("city")) == (
        ("11", "22"),
        ("Zürich", "New York"),
    )
    assert data.features["user"].tolist() == data.features["city"].tolist() == [1, 2, 1]
    assert data.features["day"].argmax(1).tolist() == [1, 4, 5]
    assert data.features["price"].tolist() == [[1234.5], [0.25], [-1]]
    assert data.labels["click"].tolist() == [1, 0, 1]


def frame(**options):
    return pd.read_csv(io.StringIO(CLEAN), **options)


def arrow():
    return pa.Table.from_pandas(frame(parse_dates=["day"]))


@pytest.fixture
def saved(tmp_path):
    def save(content, name="rows.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "make",
    [
        frame,
        lambda: frame(dtype=object),
        lambda: frame(dtype="category"),
        lambda: frame(dtype_backend="pyarrow"),
        lambda: frame().iloc[:, ::-1].set_axis([9, 3, 9]).assign(extra=[object()] * 3),
        lambda: frame().rename(columns={"user_id": "User ID "}),
        lambda: frame().to_dict("list"),
        lambda: frame().set_index("user_id"),
        lambda: frame().set_index(["city", "day"]),
        lambda: frame().set_index("city", drop=False),
        lambda: pl.read_csv(CLEAN.encode(), try_parse_dates=True),
        lambda: pl.read_csv(CLEAN.encode()).with_columns(pl.Series("*", [object()] * 3)),
        lambda: pl.read_csv(CLEAN.encode()).lazy(),
        lambda: pl.read_csv(CLEAN.encode()).cast({"user_id": pl.Int128, "click": pl.Int128}),
        lambda: frame().to_dict("records"),
        arrow,
        lambda: arrow().to_batches()[0],
        lambda: pa.Table.from_batches(arrow().to_batches(max_chunksize=1)),
        lambda: duckdb.from_arrow(arrow()),
    ],
)
def test_tables_in_memory(make):
    assert_clean(make())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 2),
        SEMICOLONS,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", " ,"),
        CLEAN.replace("\n", ",\n"),
        HEADER + BODY.replace("\n", ",\n"),
        '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"\n',
        HEADER.upper().replace("_", " ") + BODY,
        "Clicks by city, 2024\n\n" + CLEAN,
        '"Best" cities\n' + CLEAN.replace("New York", '"New York"'),
        '"Clicks\nby city",,,,\n' + CLEAN,
        '"a\nnote",' + HEADER + "".join("," + row for row in ROWS),
        "sep=;\n" + SEMICOLONS,
        ",place,,,\n" + CLEAN,
        HEADER + "\n" + ROWS[0] + "   \n,,,,\n" + ROWS[1] + ROWS[2] + ",,,,\n\n",
        "note," + HEADER + "".join('"a, ""b""\nc",' + row for row in ROWS),
    ],
)
def test_csv_as_people_save_it(text, saved):
    assert_clean(saved(text))


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (SEMICOLONS.replace(".", ","), "'1234,5' in data row 1 .*decimal=','", {"decimal": ","}),
        (CLEAN.replace("1234.5", '"1,234.5"'), "thousands=','", {"thousands": ","}),
        (
            SEMICOLONS.replace(".", ",").replace("1234", "1\u00a0234"),
            "decimal=',', thousands=' '",
            {"decimal": ",", "thousands": " "},
        ),
        (CLEAN.replace("2024-07-06", "06.07.2024"), "'%d.%m.%Y'", {"date_format": "%d.%m.%Y"}),
        (
            CLEAN.replace(",1234", ",$1234").replace("0.25", "25 %"),
            r"symbols=\['\$'\]",
            {"symbols": ["$", "%"]},
        ),
        (CLEAN.replace(",,", ",?,"), r"\(line 4\).*missing=\['\?'\]", {"missing": ["?"]}),
        (CLEAN + "Total,,,1234.75,2\n", r"\(line 5\).*skip_footer=1", {"skip_footer": 1}),
        (CLEAN + "3 rows\n\nexported today\n", "'3 rows'.*skip_footer=", {"skip_footer": 2}),
        (HEADER + ",,,EUR,\n" + BODY, "'EUR'.*skip_after_header=", {"skip_after_header": 1}),
        (BODY, "no header.*names=", {"names": HEADER.strip().split(",")}),
        ("title\n" * 150 + CLEAN, "skip=", {"skip": 150}),
        (CLEAN.replace(",", "~"), "sep=", {"sep": "~"}),
        (
            HEADER.replace("\n", ",note\n") + "".join(f"{n},{ROWS[n][:-1]},\n" for n in range(3)),
            r"ambiguous.*as R writes.*names=\[...\], skip=1",
            {"names": ["row", *HEADER.strip().split(","), "note"], "skip": 1},
        ),
        (CLEAN.encode("cp1252"), "not UTF-8.*encoding='cp1252'", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "not UTF-8.*encoding='utf-16'", {"encoding": "utf-16"}),
    ],
    ids=range(15),
)
def test_a_message_names_the_option_that_reads_the_file(content, message, options, saved):
    path = saved(content)
    with pytest.raises(ValueError, match=message):
        assert_clean(path)
    assert_clean(Table(path, **options))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (CLEAN.replace("price", "prices"), "no column 'price'.*Did you mean 'prices'"),
        (CLEAN.replace("\n", ",price\n"), "2 columns that could be 'price'"),
        (CLEAN.replace("0.25", "0,25"), r"data row 2 \(line 3\).*more fields"),
        (CLEAN.replace("0.25", "0,2,5"), r"\(line 3\).*more fields"),
        (HEADER + "".join(f"{n},{ROWS[n]}" for n in range(3)), "more fields.*as R writes"),
        (HEADER + BODY.replace("\n", ",\n").replace("0.25,0,", "0,25,0"), "row 2 .*more fields"),
        (HEADER + ",,,,,,\n" + BODY.replace("0.25", "0,25"), "more fields"),
        (CLEAN.replace("New York", '  "New York"'), r"data row 2 \(line 3\).*one space"),
        (CLEAN.replace("New York", '\t"New York"'), r"data row 2 \(line 3\).*a tab"),
        (CLEAN.replace("New York", '  "New York, NY"'), "one space"),
        (CLEAN.replace("New York", '  "New York, NY, US"'), "one space"),
        (CLEAN.replace("22,New York", '  "22","  ""a"""'), "data row 2.*has a quote after"),
        (
            HEADER + '1,"  ""a""\nb",2024-01-01,1,1\n\n' * 40_000 + '1,  "a",2024-01-01,1,1\n',
            r"data row 40001 \(line 120002\).*has a quote after",
        ),
        (CLEAN[:-4], r"data row 3 \(line 4\).*fewer fields"),
        (CLEAN.replace("New", '"New'), r"\(line 3\).*quote is not closed"),
        (CLEAN.replace("New", '"New"'), r"\(line 3\).*quote is not closed"),
        (CLEAN.replace("22,", '"22,'), r"\(line 3\).*quote is not closed"),
        (CLEAN.replace(",0\n", ',"0\n'), r"\(line 3\).*quote is not closed"),
        (
            "title\n" + HEADER + '\n1,"a\nb",2024-01-01,1,1\n\n2,c,2024-01-01,cheap,1\n',
            r"Column 'price' holds 'cheap' in data row 2 \(line 7\) of '.*rows.csv'",
        ),
        ((HEADER + "1,a,2024-01-01,1,1\n" * 9000 + BODY).encode("cp1252"), "not UTF-8.*encoding="),
        (b"PAR1 cut short", "not a whole Parquet file"),
        (CLEAN + CLEAN, r"data row 4 \(line 5\).*repeats the header"),
        (2 * ("\ufeff" + CLEAN.replace(",", ", ")), r"\(line 5\).*repeats the header"),
        ('"a\ntitle"\n' + CLEAN.replace("0.25", "0,2,5"), r"\(line 5\).*more fields"),
        ('"a\ntitle"\n' + CLEAN.replace("0.25", "low"), r"'low' in data row 2 \(line 5\)"),
    ],
    ids=range(27),
)
def test_a_broken_file_is_never_read_in_part(content, message, saved):
    with pytest.raises(ValueError, match=message):
        VECTORIZER.fit(saved(content))


@pytest.mark.parametrize("title", ['"two\nlines",,,,\n', '"never closed\n\n', '"a" b\n"c" d\n'])
def test_skip_counts_lines_whatever_quotes_they_hold(title, saved):
    assert_clean(Table(saved(title + CLEAN.replace("New York", '"New York"')), skip=2))


def test_a_byte_order_mark_is_no_part_of_utf8_text(saved):
    assert_clean(Table(saved("\ufeff" + CLEAN.replace("user_id", '"user_id"')), encoding="utf-8"))


@pytest.mark.parametrize(
    ("header", "options"), [("0,1", {}), ("a", {}), ("a,b", {"names": ["a", "b"]})]
)
def test_a_row_of_data_that_equals_the_header_is_kept(header, options, saved):
    table = Table(saved(f"{header}\n" * 2), **options)
    assert Vectorizer({"x": Index(header[0])}).fit(table).vocabulary("x") == (header[0],)


def test_a_point_that_may_group_thousands_is_not_guessed(saved):
    path, vec = saved("n;m\n1.250;1.250\n12;0.5\n"), Vectorizer({"x": "n"}).fit({"n": [1]})
    with pytest.raises(ValueError, match="'1.250' .*ambiguous"):
        vec.transform(path)
    assert vec.transform(Table(path, decimal=".")).features["x"][0] == 1.25
    assert vec.transform(Table(path, decimal=",", thousands=".")).features["x"][0] == 1250
    assert Vectorizer({"x": "m"}).fit(path).transform(path).features["x"][0] == 1.25


@pytest.mark.parametrize("sep", ",\t ")
def test_a_quoted_value_may_begin_with_spaces_and_a_quote(sep, saved):
    text = f'n{sep}c\n1{sep}"  ""a"""\n2{sep}"\t""b"" c"\n'
    vec = Vectorizer({"x": Index("c")}).fit(Table(saved(text), sep=sep))
    assert vec.vocabulary("x") == ('"a"', '"b" c')


def test_rows_that_may_start_with_their_names_follow_the_header(saved):
    vec = Vectorizer({"x": Index("a")})
    assert vec.fit(saved(",a,b\n1,x,\n2,y,\n")).vocabulary("x") == ("x", "y")
    assert vec.fit(saved("a,b,\n1,x,\n2,y,\n")).vocabulary("x") == ("1", "2")


def test_a_last_row_called_total_can_be_kept(saved):
    table = Table(saved("firm,n\nShell,1\nTotal,2\n"), skip_footer=0)
    assert Vectorizer({"x": Index("firm")}).fit(table).vocabulary("x") == ("Shell", "Total")


def test_a_file_without_a_header(saved):
    names = HEADER.strip().split(",")
    path = saved("|1x3 Cross validator\n" + BODY.replace(",", ", "))
    with pytest.raises(ValueError, match=r"'\|1x3 Cross validator'.*skip="):
        assert_clean(Table(path, names=names))
    assert_clean(Table(path, names=names, skip=1))
    with pytest.raises(ValueError, match="no header with the given names=.*with skip="):
        assert_clean(Table(path, names=names, skip_after_header=1))
    assert_clean(Table(saved(CLEAN), names=names))


@sweep(20)
@given(st.lists(st.text(" ab,;\"\n'\\é", max_size=6), min_size=1), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, values, sep):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=sep).writerows([("n", "text"), *enumerate(values)])
    vec = Vectorizer({"x": Index("text")}).fit(path)
    found = [vec.vocabulary("x")[i - 1] for i in vec.transform(path).features["x"]]
    assert found == [value.strip() for value in values]


@pytest.mark.parametrize(("name", "pack"), [("rows.csv", bytes), ("rows.csv.gz", gzip.compress)])
def test_a_late_line_break_within_quotes_loses_and_repeats_no_row(name, pack, saved):
    rows = [f"{n},{'x' * 40}\n" for n in range(300_000)]
    rows[299_000] = '299000,"two\n1,lines"\n'
    path = saved(pack(("n,note\n" + "".join(rows)).encode()), name)
    numbers = Vectorizer({"n": "n"}).fit({"n": [0]}).transform(path).features["n"]
    np.testing.assert_array_equal(numbers[:, 0], np.arange(300_000))


def test_compressed_files(saved, tmp_path):
    assert_clean(saved(gzip.compress(CLEAN.encode()), "rows.csv.GZ"))
    long = HEADER + "".join(f"{n},a,2024-01-01,1,1\n" for n in range(40_000))
    with pytest.raises(ValueError, match=r"Cannot (read|unpack)"):
        VECTORIZER.fit(saved(gzip.compress(long.encode())[:-9000], "cut.csv.gz"))
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("rows.csv", CLEAN)
    assert_clean(tmp_path / "rows.zip")
    with zipfile.ZipFile(tmp_path / "rows.zip", "a") as archive:
        archive.writestr("more.csv", CLEAN)
    with pytest.raises(ValueError, match="holds: rows.csv, more.csv"):
        assert_clean(tmp_path / "rows.zip")
    assert_clean(saved(bz2.compress(CLEAN.encode()), "rows.csv.bz2"))
    assert_clean(saved(lzma.compress(CLEAN.encode()), "rows.csv.xz"))
    assert_clean(saved(pa.compress(CLEAN.encode(), "zstd", asbytes=True), "rows.csv.zst"))
    with pytest.raises(ValueError, match="Cannot read"):
        VECTORIZER.fit(saved(pa.compress(long.encode(), "zstd", asbytes=True)[:-99], "cut.csv.zst"))


def test_parquet(tmp_path):
    table = arrow().add_column(0, "nested", pa.array([{"a": 1, "b": [2]}] * 3))
    pq.write_table(table, tmp_path / "rows", row_group_size=2)
    assert_clean(str(tmp_path / "rows"))
    pq.write_table(table.set_column(4, "price", pa.array(["1", "2", "x"])), tmp_path / "bad.pq")
    with pytest.raises(ValueError, match=r"'price' holds 'x' in row 2 .* of '.*bad.pq'"):
        assert_clean(tmp_path / "bad.pq")


def test_a_parquet_column_may_be_called_file_row_number(tmp_path):
    pq.write_table(arrow().append_column("file_row_number", [[7, 8, 9]]), tmp_path / "rows.pq")
    assert_clean(tmp_path / "rows.pq")


def test_a_duration_in_parquet_is_no_number_of_unknown_unit(tmp_path):
    pd.DataFrame({"c": pd.to_timedelta([1], unit="h")}).to_parquet(tmp_path / "rows.pq")
    with pytest.raises(ValueError, match=r"holds .*1:00:00 .*duration.*not a number\.$"):
        Vectorizer({"x": "c"}).fit(tmp_path / "rows.pq")


def test_a_folder_with_rows_that_do_not_count_or_cannot_be_reached(saved, tmp_path):
    saved(CLEAN, "delta/a.csv")
    saved("{}", "delta/_delta_log/0.json")
    with pytest.raises(ValueError, match="Delta Lake"):
        VECTORIZER.fit(tmp_path / "delta")
    for name, target in (("to_folder", tmp_path / "delta"), ("broken", tmp_path / "absent")):
        saved(CLEAN, f"{name}/a.csv").with_name("more").symlink_to(target)
        with pytest.raises(ValueError, match="holds 'more', a link"):
            VECTORIZER.fit(tmp_path / name)


def test_a_folder_of_differing_files(saved, tmp_path):
    saved(HEADER + ROWS[0], "a.csv")
    saved(frame()[1:2].iloc[:, ::-1].to_parquet(), "b/part.parquet")
    saved((HEADER + ROWS[2]).upper().replace("ZÜRICH", "Zürich"), "c.CSV")
    for name in ("_SUCCESS", ".a.csv.crc", "README.md", "_temporary/d.csv"):
        saved("not data", name)
    assert_clean(tmp_path)
    assert_clean([tmp_path / "a.csv", str(tmp_path / "b"), tmp_path / "c.CSV"])
    saved("rows", "d.pdf")
    with pytest.raises(ValueError, match="holds 'd.pdf'"):
        assert_clean(tmp_path)


def test_partition_folders_are_columns(tmp_path):
    root = tmp_path / "price=9"  # above the table, so no part of it
    pq.write_to_dataset(arrow().take([1, 0, 2]), root, ["city", "user_id"])
    vec = VECTORIZER.fit(frame())
    expected = vec.transform(frame().iloc[[1, 0, 2]])
    jax.tree.map(np.testing.assert_array_equal, vec.transform(root), expected)
    assert Vectorizer({"city": Index("city")}).fit(root).vocabulary("city")[1] == "New York"


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_names_and_paths_are_only_text(suffix, tmp_path):
    name = 'a\'); DROP TABLE t; -- "b".*'
    folder = tmp_path / "it's [1] *?"
    folder.mkdir()
    for stem, value in (("*", 1), ("other", 2)):
        table = pd.DataFrame({name: [value], "c0": [9]})
        getattr(table, f"to_{suffix}")(folder / f"{stem}.{suffix}", index=False)
    path = folder / f"*.{suffix}"
    assert Vectorizer({"x": name}).fit(path).transform(path).features["x"].tolist() == [[1]]


def test_nothing_is_fetched():
    with pytest.raises(ValueError, match="is a URL"):
        VECTORIZER.fit("nowhere://bucket/rows.csv")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "absent.csv", "no file or folder 'absent.csv'"),
        (lambda: "absent/*.csv", r"no file or folder 'absent/\*.csv'"),
        (lambda: np.zeros((3, 5)), "got ndarray"),
        (lambda: arrow().to_reader(), r"only once; pass its .read_all\(\)"),
        (lambda: frame().to_dict("list") | {"click": [1]}, "same number of rows"),
        (
            lambda: [*frame().to_dict("records"), {"city": "Oslo"}],
            "In row 3: .*no column 'user_id'",
        ),
        (lambda: frame().to_dict(), "an array of values or vectors, got a dict"),
        (lambda: frame().to_dict("list") | {"user_id": np.ones((3, 1, 2))}, r"shape \(3, 1, 2\)"),
        (lambda: frame().drop(columns=["city", "day"]), "no column 'city', 'day'"),
        (lambda: Table(frame(), sep=";"), "sep= is for CSV files"),
        (lambda: Table("a.csv", thousands="."), "cannot mark both"),
        (lambda: Table("a.csv", encoding="ansi-ish"), "no encoding"),
        (lambda: Table("a.csv", skip=-1), "number of rows"),
    ],
)
def test_what_is_not_a_table_is_refused(make, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        VECTORIZER.fit(make())


def test_two_wanted_columns_are_never_the_same_one():
    with pytest.raises(ValueError, match="no column 'ab'"):
        Vectorizer({"x": ["a_b", "ab"]}).fit({"a_b": [1]})


def test_tables_are_told_from_a_networks_inputs(tmp_path):
    tables = [frame(), arrow(), pl.from_arrow(arrow()), "a.csv", tmp_path, ["a.csv"], Table({})]
    inputs = [{"a": [1]}, np.zeros(2), [np.zeros(2)], [], frame()["click"], pl.Series([1]), None]
    assert all(map(is_table, tables))
    assert not any(map(is_table, inputs))
