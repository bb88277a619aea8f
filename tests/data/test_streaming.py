import jax
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdl.data import Index, OneHot, UnseenValuesWarning, Vectorizer
from jaxdl.data.batching import Stream
from jaxdl.data.reading import chunks, frames, typed_files
from jaxdl.data.reading.chunks import Chunk

ROWS = 600
TABLE = pa.table({"n": np.arange(ROWS), "kind": np.arange(ROWS) % 3, "y": np.arange(ROWS) * 2})
VEC = Vectorizer({"n": "n", "kind": OneHot("kind")}, {"y": "y"}).fit(TABLE)


@pytest.fixture(scope="module", autouse=True)
def _small_chunks():
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module in (chunks, frames):
            monkeypatch.setattr(module, "CHUNK_ROWS", 50)
        monkeypatch.setattr(typed_files, "_FEWEST_ROWS", 100)
        yield


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    pyarrow.csv.write_csv(TABLE, root / "one.csv")
    pq.write_table(TABLE, root / "one.parquet", row_group_size=50)
    (root / "many").mkdir()
    for part in range(6):
        pyarrow.csv.write_csv(TABLE.slice(part * 100, 100), root / "many" / f"{part}.csv")
    return {"memory": TABLE} | {name: root / name for name in ("one.csv", "one.parquet", "many")}


@pytest.fixture(scope="module", params=["memory", "one.csv", "one.parquet", "many"])
def stream(request, sources):
    return VEC.stream(sources[request.param], buffer_rows=130)


def numbers(batches):
    """Each batch's row numbers, having checked that a row's cells stayed together."""
    found = []
    for batch in batches:
        n = batch.features["n"][:, 0].astype(int)
        np.testing.assert_array_equal(batch.labels["y"], 2 * n)
        np.testing.assert_array_equal(batch.features["kind"].argmax(1), n % 3)
        found.append(n.tolist())
    return found


def flat(batches):
    return [n for batch in numbers(batches) for n in batch]


def test_without_a_seed_it_is_the_table_in_order(stream):
    assert isinstance(stream, Stream)
    batches = list(stream.read_batches(256))
    assert list(map(len, batches)) == [256, 256, 88]
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    jax.tree.map(np.testing.assert_array_equal, joined, VEC.transform(TABLE))


def test_the_order_depends_on_the_seed_alone(stream):
    order = flat(stream.read_batches(32, seed=(0, 1)))
    assert sorted(order) == list(range(ROWS))
    assert np.mean(np.diff(order) == 1) < 0.05
    assert flat(stream.read_batches(77, seed=(0, 1))) == order
    assert flat(stream.read_batches(32, seed=(0, 2))) != order


@pytest.mark.parametrize("source", ["memory", "one.parquet", "many"])
def test_a_batch_draws_on_distant_parts_of_the_table(source, sources):
    stream = VEC.stream(sources[source], buffer_rows=150)
    first = [numbers([next(stream.read_batches(64, seed=seed))])[0] for seed in range(4)]
    assert np.median(np.ptp(first, axis=1)) > 150


@settings(max_examples=6)
@given(st.integers(1, 200), st.integers(0, 12), st.none() | st.integers(0, 9), st.integers(1, 3))
def test_a_pass_resumes_at_any_batch(stream, size, start, seed, count):
    options = {"seed": seed, "share": (count - 1, count)}
    whole = numbers(stream.read_batches(size, **options))
    assert numbers(stream.read_batches(size, start=start, **options)) == whole[start:]


@pytest.mark.parametrize("count", [2, 5])
def test_shares_are_disjoint_whole_and_even(stream, count):
    shares = [flat(stream.read_batches(64, seed=3, share=(i, count))) for i in range(count)]
    assert sorted(n for share in shares for n in share) == list(range(ROWS))
    assert max(map(len, shares)) <= 1.25 * ROWS / count


def test_a_share_may_be_empty():
    assert list(VEC.stream(TABLE[:1]).read_batches(4, share=(1, 2))) == []


def test_a_process_opens_only_its_own_files(tmp_path):
    for part in range(2):
        pq.write_table(TABLE.slice(part * 300, 300), tmp_path / f"{part}.parquet")
    stream = VEC.stream(tmp_path)
    (tmp_path / "1.parquet").unlink()
    assert flat(stream.read_batches(64, share=(0, 2))) == list(range(300))
    with pytest.raises(ValueError, match=r"Cannot read .*1\.parquet"):
        flat(stream.read_batches(64, share=(1, 2)))


def test_only_the_buffer_that_is_due_is_encoded(stream, monkeypatch):
    encoded = []
    monkeypatch.setattr(Chunk, "forget", lambda chunk: encoded.append(len(chunk)))
    next(stream.read_batches(10, seed=0, start=27))
    assert sum(encoded) == 130


def test_a_bad_cell_keeps_its_row_through_sharing_and_shuffling(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("n,kind,y\n" + "1,1,1\n" * 333 + "one,1,1\n" + "1,1,1\n" * 99)
    with pytest.raises(ValueError, match=r"'n' holds 'one' in data row 334 \(line 335\)"):
        list(VEC.stream(path, buffer_rows=70).read_batches(8, seed=0, share=(1, 2)))


def test_unseen_values_are_reported_once_a_pass():
    stream = Vectorizer({"n": Index("n")}).fit(TABLE[:100]).stream(TABLE, buffer_rows=64)
    with pytest.warns(UnseenValuesWarning, match="'n' in 500 of 600 rows") as caught:
        list(stream.read_batches(32))
    assert len(caught) == 1


def test_mistakes_show_before_a_row_is_read(sources):
    with pytest.raises(ValueError, match="labels=False"):
        VEC.stream(TABLE.drop_columns("y"))
    with pytest.raises(ValueError, match="buffer_rows"):
        VEC.stream(TABLE, buffer_rows=0)
    with pytest.raises(ValueError, match="index < count"):
        VEC.stream(TABLE).read_batches(8, share=(2, 2))
