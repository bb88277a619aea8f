import numpy as np
import pandas as pd
import polars as pl
import pytest

from jaxdl import data
from jaxdl.data import Table, Vectorizer
from tests.data.test_encoders import chunks_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = 1600


@pytest.fixture(scope="module")
def shop():
    rng, n = np.random.default_rng(0), np.arange(ROWS)
    columns = {
        "id": n,
        "price": np.where(n % 9 == 0, np.nan, rng.lognormal(size=ROWS)),
        "member": np.array(["Y", "N"])[n % 2],
        "city": np.array(["Oslo", "Rome", "Lima"])[n % 3],
        "zip": np.array(["01234", "99999", "00501"])[n % 3],
        "user_id": n % 200,
        "when": (pd.Timestamp("2024-01-01") + pd.to_timedelta(n % 40, "D")).strftime("%d/%m/%Y"),
        "tags": [["a", "b"][: i % 3] for i in n],
        "point": rng.normal(size=(ROWS, 2)).tolist(),
        "y": n % 3,
    }
    return pd.DataFrame(columns)


EXPECTED = """Vectorizer(
    inputs={
        'features': [
            Standardize('price'),
            Bucketize('price', 7, smooth=True),
            Standardize('member'),
            OneHot('city', unseen='ignore'),
            OneHot('zip', unseen='ignore'),
            DatePart('when', 'month', missing='zeros'),
            DatePart('when', 'day', missing='zeros'),
            DatePart('when', 'weekday', missing='zeros'),
            'point',
        ],
        'ids': [Index('user_id', min_count=4, unseen='ignore')],
        'tags': Tags('tags', min_count=10, unseen='ignore', length=2),
    },
    labels={'y': Classes('y')},
)"""


@pytest.mark.parametrize("source", ["pandas", "polars", "csv", "parquet", "small chunks"])
def test_the_choice_is_the_same_from_any_source(shop, source, tmp_path, monkeypatch):
    table = pl.from_pandas(shop) if source == "polars" else shop
    if source in ("csv", "parquet"):
        getattr(shop, f"to_{source}")(table := tmp_path / f"rows.{source}")
    if source == "small chunks":
        chunks_of(monkeypatch, 401)
    vec = Vectorizer.infer(table, label="y", exclude=["id"])
    assert repr(vec) == EXPECTED
    assert eval(EXPECTED, vars(data)).fit(table) == vec


def test_a_few_whole_numbers_get_a_feature_each():
    vec = Vectorizer.infer({"quarter": np.arange(ROWS) % 4})
    assert vec.transform({"quarter": [2]}).features["features"][0, 1:].tolist() == [0, 0, 1, 0]


def test_columns_that_cannot_serve_are_named():
    table = {"x": range(99), "name": [f"n{i}" for i in range(99)], "same": [1] * 99}
    table |= {"empty": [None] * 99, "wait": pd.to_timedelta(range(99), "s")}
    why = r"'name' \(.*repeat\), 'same' \(one value\), 'empty' \(no values\), 'wait' \(no encoder"
    with pytest.warns(UserWarning, match=why):
        assert Vectorizer.infer(table).feature_names("features") == ["x"]
    with pytest.raises(ValueError, match="no column 'nme'.*Did you mean 'name'"):
        Vectorizer.infer(table, exclude="nme")


@pytest.mark.parametrize(
    ("cells", "options"),
    [(["$1", "$2"], {"symbols": "$"}), ([*"123456"] * 3 + ["?"], {"missing": "?"})],
)
def test_numbers_that_need_an_option_are_not_silently_text(cells, options):
    with pytest.warns(UserWarning, match=f"taken as text.*{next(iter(options))}="):
        Vectorizer.infer({"c": cells})
    assert "Standardize('c'" in repr(Vectorizer.infer(Table({"c": cells}, **options)))


def test_intervals_are_categories_with_no_warning():
    names = Vectorizer.infer({"c": ["(0, 18]", "(18, 65]"]}).feature_names("features")
    assert names == ["c=(0, 18]", "c=(18, 65]"]


def test_ambiguous_dates_stay_refused_and_zones_are_read_in_utc(monkeypatch):
    chunks_of(monkeypatch, 1)
    names = Vectorizer.infer({"c": ["01/02/2024", "08/02/2024", "15/02/2024"]}).feature_names(
        "features"
    )
    assert names == [f"c day={day}" for day in range(1, 32)]
    with pytest.raises(ValueError, match="two ways"):
        Vectorizer.infer({"c": ["01/02/2024", "02/03/2024"]})
    vec = Vectorizer.infer({"c": ["2024-01-01T10:00+01:00", "2024-01-01T11:00Z"]})
    assert "[DatePart('c', 'hour', timezone='UTC', missing='zeros')]" in repr(vec)


@pytest.mark.parametrize(
    ("label", "encoder"),
    [
        (["a", "b"] * 25, "Classes"),
        ([True, False] * 25, "Classes"),
        (range(50), "Standardize"),
        ([0.5, 1] * 25, "Standardize"),
    ],
)
def test_a_label_is_classes_or_a_quantity(label, encoder):
    assert f"'y': {encoder}('y')" in repr(Vectorizer.infer({"x": range(50), "y": label}, "y"))


def test_many_values_are_counted_closely_enough():
    table = {
        "often": [f"a{i % 12_000}" for i in range(16_000)],
        "once": [f"a{i}" for i in range(16_000)],
    }
    with pytest.warns(UserWarning, match=r"left out: 'once' \([^)]*\)\. "):
        assert Vectorizer.infer(table).size("ids") == 4_001
