import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdl import parallel
from jaxdl.parallel import bits, messages, thresholds
from tests.helpers import normal

ONE = int(np.float32(1).view(np.int32))


def context(residual=None, threshold=0.0, density=0.0):
    return parallel.ThresholdContext(residual, 0, threshold, density, jax.random.key(7))


def test_the_words_of_both_formats():
    residual = [1.5, -2.5, -0.6, 0.6]
    indices, rest = parallel.encode(residual, 1.0, format="indices")
    assert indices.words.tolist() == [2, 4, ONE, 0, 1, -2]
    np.testing.assert_allclose(rest, [0.5, -1.5, -0.6, 0.6])
    bitmap, bitmap_rest = parallel.encode(residual, 1.0, format="bitmap")
    assert bitmap.words.tolist() == [2, 4, ONE, 1, 0b11 + (0b10 << 16)]
    assert bitmap_rest.tolist() == rest.tolist()
    assert parallel.decode(bitmap).tolist() == parallel.decode(indices).tolist() == [1, -1, 0, 0]


def test_the_words_of_a_packed_message():
    residual = np.zeros(16)
    residual[[2, 3, 13]] = 1, -1, -1
    message, _ = parallel.encode(residual, 1.0, format="packed", capacity=4)
    # Two low bits and a sign for each of 2, 3 and 13, and their high parts 0, 0 and 3 in unary.
    assert message.words.tolist() == [3, 16, ONE, 3, 0b011_111_100, 0b100011]


@settings(max_examples=60)
@given(st.sampled_from([(64, 1), (64, 64), (1000, 7), (4097, 300), (70_001, 33)]), st.data())
def test_packing_loses_nothing_wherever_the_entries_lie(sizes, data):
    size, capacity = sizes
    first = data.draw(st.sampled_from([0, size - capacity]))
    runs = st.integers(0, capacity).map(lambda count: range(first + count, first + capacity))
    places = list(data.draw(runs | st.sets(st.integers(0, size - 1), max_size=2 * capacity)))
    residual = np.zeros(size, "f4")
    residual[places] = normal(len(places))
    options = {"capacity": capacity, "mean_magnitude": True, "offset": size}
    packed, rest = parallel.encode(residual, 1e-9, format="packed", **options)
    plain, plain_rest = parallel.encode(residual, 1e-9, format="indices", **options)
    decode = jax.jit(parallel.decode)
    np.testing.assert_array_equal((decode(packed), rest), (decode(plain), plain_rest))
    assert packed.words.size <= 4 + 2 + capacity * (3 + np.log2(size / capacity)) / 32 + 0.1


@pytest.mark.parametrize("capacity", [1, 3])
def test_packed_places_reach_the_largest_size(capacity):
    size = messages.MAX_SIZE
    places = np.int32([0, 2**30, size - 1])[-capacity:]
    words = bits.encode_places(jax.numpy.asarray(places), places > 0, size)
    found, negative = jax.device_get(bits.decode_places(words, size, capacity))
    assert found[found < size].tolist() == places.tolist()
    assert negative[found < size].tolist() == (places > 0).tolist()


@pytest.mark.parametrize(
    ("count", "expected"), [(0, "indices"), (1, "indices"), (9, "indices"), (10, "bitmap")]
)
def test_the_smaller_format_is_chosen_and_a_lone_entry_is_sent(count, expected):
    message, _ = parallel.encode(np.arange(160) < count, 1.0)
    assert (message.format, message.count) == (expected, count)


@settings(max_examples=60)
@given(
    st.sampled_from([(1, 1), (33, 4), (100, 100), (257, 20)]),
    st.sampled_from(messages.FORMATS),
    st.floats(0.125, 3, width=32),
    st.integers(0, 2**32 - 1),
)
def test_against_numpy(sizes, format, threshold, offset):
    size, capacity = sizes
    residual = normal(size, seed=offset)
    options = {"capacity": capacity, "format": format, "offset": offset, "mean_magnitude": True}
    message, rest = parallel.encode(residual, threshold, **options)
    over = np.flatnonzero(abs(residual) >= threshold)
    chosen = np.roll(over, -(offset % len(over)))[:capacity] if len(over) > capacity else over
    expected = np.zeros(size, "f4")
    expected[chosen] = np.sign(residual[chosen]) * abs(residual[chosen]).sum() / max(len(chosen), 1)
    assert message.count == len(chosen)
    np.testing.assert_allclose(parallel.decode(message), expected, rtol=1e-5)
    np.testing.assert_array_equal(rest, residual - parallel.decode(message))


@pytest.mark.parametrize("options", [{"format": "bitmap"}, {"format": "indices", "capacity": 2}])
def test_a_computed_threshold_of_zero_sends_no_zeros(options):
    residual, threshold = np.float32([0, 0, 0, 1, -3]), jax.numpy.zeros(())
    message, rest = parallel.encode(residual, threshold, mean_magnitude=True, **options)
    assert parallel.decode(message).tolist() == [0, 0, 0, 2, -2]
    assert rest.tolist() == [0, 0, 0, -1, -1]


@pytest.mark.parametrize("size", [1000, 300_000])
def test_the_quantile_finds_its_density(size):
    residual = normal(size) * np.tile([1, 0.01], size // 2).astype("f4")  # trips a plain stride
    threshold = parallel.Quantile(0.02).choose(context(jax.numpy.asarray(residual)))
    assert np.mean(abs(residual) >= threshold) == pytest.approx(
        0.02, rel=0.1 if size > 1000 else 1e-6
    )


@pytest.mark.parametrize(
    ("algorithm", "density", "factor"),
    [
        (parallel.Adaptive(), 1e-5, 0.965936),
        (parallel.Adaptive(), 1e-3, 1),
        (parallel.Adaptive(), 0.1, 1 / 0.965936),
        (parallel.TargetSparsity(), 0.9e-3, 0.965936),
        (parallel.TargetSparsity(), 1e-3, 1),
        (parallel.TargetSparsity(), 1.1e-3, 1 / 0.965936),
    ],
)
def test_the_controllers_of_deeplearning4j(algorithm, density, factor):
    assert float(algorithm.choose(context(None, 0.0, density))) == pytest.approx(1e-4)
    assert float(algorithm.choose(context(None, 2.0, density))) == pytest.approx(2 * factor)


def test_clipping_every_fifth_step():
    clipped = [parallel.Clipping()(np.array([-20.0, 3]), 2.0, step).tolist() for step in (0, 4, 5)]
    assert clipped == [[-20, 3], [-20, 3], [-10, 3]]


def test_average_threshold_skips_unused_workers():
    values = np.array([1, 0, np.nan, 3], "f4")
    assert parallel.average_threshold(values) == 2
    assert (
        jax.pmap(lambda t: parallel.average_threshold(t, axis_name="d"), "d")(values).tolist()
        == [2] * 4
    )


def test_largest_is_exact():
    values, ranks = normal(1500), np.array([1, 77, 600, 1500])  # by top_k, then by bisection
    assert [thresholds.largest(values, rank) for rank in ranks] == list(
        np.sort(abs(values))[-ranks]
    )


def test_a_model_beyond_int32_is_refused_before_anything_is_allocated():
    with pytest.raises(ValueError, match="at most 2,147,483,584 values; got 4,294,967,296"):
        parallel.threshold_sharing("d").init(jax.ShapeDtypeStruct((2**16, 2**16), "f4"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: parallel.ThresholdSharing(threshold=0),
        lambda: parallel.ThresholdSharing(threshold=parallel.Adaptive),
        lambda: parallel.ThresholdSharing(residual="clip"),
        lambda: parallel.ThresholdSharing(boundary=100),
        lambda: parallel.ThresholdSharing(codec=object(), threshold=1.0),
        lambda: parallel.ThresholdSharing(codec=object()),
        lambda: parallel.ThresholdSharing(threshold=""),
        lambda: parallel.ThresholdSharing(timeout=0),
        lambda: parallel.ParameterAveraging(timeout=-1),
        lambda: parallel.encode(np.ones(2), np.float32(0)),
        lambda: parallel.Adaptive(min_density=0.5, max_density=0.1),
        lambda: parallel.Quantile(0),
        lambda: parallel.Clipping(multiple=0.5),
        lambda: parallel.ParameterAveraging(0),
        lambda: parallel.ParameterAveraging(outer_optimizer=0.7),
        lambda: parallel.ThresholdSharing(every=0),
        lambda: parallel.ThresholdSharing(every=None),
        lambda: parallel.threshold_sharing("d", every=2.0),
        lambda: parallel.encode(np.ones((2, 2)), 1.0),
        lambda: parallel.encode(np.ones(2, np.complex64), 1.0),
        lambda: parallel.threshold_sharing("d").init([np.ones(2, "f4"), np.ones(2, np.complex64)]),
    ],
)
def test_bad_options(make):
    with pytest.raises((ValueError, TypeError), match="got|must|leave"):
        make()
