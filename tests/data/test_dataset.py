import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdl import MultiDataSet
from tests.helpers import assert_identical

ROWS = np.arange(10)
DATA = MultiDataSet({"a": ROWS[:, None], "b": -ROWS}, [2 * ROWS], weights=ROWS + 1.0)


def test_slicing_keeps_the_fields_together():
    for rows, expected in [
        (slice(2, 4), [2, 3]),
        (-1, [9]),
        ([5, 0], [5, 0]),
        (ROWS > 7, [8, 9]),
        ([], []),
    ]:
        part = DATA[rows]
        assert len(part) == len(expected)
        assert part.features["a"][:, 0].tolist() == (part.labels[0] // 2).tolist() == expected
    with pytest.raises(IndexError):
        jax.device_put(DATA)[[10]]


def test_split():
    first, second = DATA.split(0.7)
    assert_identical(MultiDataSet.concatenate([first, second]), DATA)
    first, second = DATA.split(0.7, seed=1)
    assert (len(first), len(second)) == (7, 3)
    assert sorted([*first.weights, *second.weights]) == DATA.weights.tolist()
    assert first.weights.tolist() != sorted(first.weights)
    with pytest.raises(ValueError, match="between 0 and 1"):
        DATA.split(80)


@given(st.integers(1, 12), st.none() | st.integers(0, 5))
def test_batches_have_one_shape_and_each_row_once(size, seed):
    batches = list(DATA.batches(size, seed=seed))
    assert len({(len(batch), jax.tree.structure(batch)) for batch in batches}) == 1
    joined = MultiDataSet.concatenate(batches)
    real = joined if joined.row_mask is None else joined[joined.row_mask]
    assert sorted(real.labels[0]) == (2 * ROWS).tolist()
    assert_identical(list(DATA.batches(size, seed=seed, start=1)), batches[1:])


@given(st.lists(st.integers(0, 4), min_size=2, max_size=6), st.data())
def test_concatenating_sequences_equals_building_them_at_once(lengths, data):
    lengths = [1, *lengths, 2]
    cut = data.draw(st.integers(1, len(lengths) - 1))
    rows = [np.full((length, 2), n + 1.0) for n, length in enumerate(lengths)]
    steps = [np.arange(length) for length in lengths]
    parts = [
        MultiDataSet.from_sequences(rows[part], steps[part])
        for part in (slice(cut), slice(cut, None))
    ]
    whole = MultiDataSet.from_sequences(rows, steps)
    assert_identical(MultiDataSet.concatenate(parts), whole)
    assert whole.feature_masks.sum(1).tolist() == whole.label_masks.sum(1).tolist() == lengths
    assert whole.features.sum((1, 2)).tolist() == [row.sum() for row in rows]


def test_from_sequences_leaves_fixed_inputs_and_labels_alone():
    data = MultiDataSet.from_sequences(
        {"words": [[4, 5, 6], []], "age": np.ones((2, 1))}, [[0, 1], [1, 0]], length=4
    )
    assert data.features["words"].tolist() == [[4, 5, 6, 0], [0, 0, 0, 0]]
    assert data.features["words"].dtype.kind == "i"
    assert (list(data.feature_masks), data.labels.shape, data.label_masks) == (
        ["words"],
        (2, 2),
        None,
    )
    with pytest.raises(ValueError, match="row 0 has 3 steps, more than length=2"):
        MultiDataSet.from_sequences([[4, 5, 6]], length=2)


def test_a_mask_lands_on_its_own_rows_after_a_part_without_one():
    plain = MultiDataSet(np.ones((2, 2, 1)), [0, 0])
    masked = MultiDataSet(
        np.ones((1, 3, 1)), [0], feature_masks=[[1, 0, 1]], label_masks=[0], weights=[3.0]
    )
    joined = MultiDataSet.concatenate([plain, masked])
    assert joined.feature_masks.tolist() == [[1, 1, 0], [1, 1, 0], [1, 0, 1]]
    assert (joined.label_masks.tolist(), joined.weights.tolist()) == ([1, 1, 0], [1, 1, 3])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MultiDataSet(ROWS, ROWS[:9]), "features has 10, labels has 9"),
        (lambda: MultiDataSet([[1, 2], [3]]), "from_sequences"),
        (lambda: MultiDataSet([np.ones(2), np.ones(3)]), "from_sequences"),
        (lambda: MultiDataSet(ROWS, ["cat"] * 10), "labels must hold numbers"),
        (lambda: MultiDataSet(ROWS, row_mask=ROWS), "holds 2.*weights="),
        (lambda: MultiDataSet(ROWS, feature_masks=np.ones((10, 1, 1))), r"\(batch, time\)"),
        (lambda: MultiDataSet(np.ma.masked_less(ROWS, 2)), "masked array"),
        (lambda: MultiDataSet({}), "needs features"),
        (lambda: list(DATA), "batches"),
        (lambda: MultiDataSet.concatenate([DATA, MultiDataSet(ROWS)]), "same features"),
        (
            lambda: MultiDataSet.concatenate([MultiDataSet([[1]]), MultiDataSet([[1, 2]])]),
            "give a .* mask",
        ),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_labels_that_must_be_padded_keep_the_mask_that_they_inherited():
    short, long = (
        MultiDataSet(
            np.ones((1, steps, 1)), np.ones((1, steps, 1)), feature_masks=np.arange(steps)[None] < 1
        )
        for steps in (2, 3)
    )
    assert MultiDataSet.concatenate([short, long]).label_masks.tolist() == [[1, 0, 0]] * 2
