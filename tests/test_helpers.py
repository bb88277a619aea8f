import numpy as np
import pytest

from tests.helpers import assert_close


@pytest.mark.parametrize(("size", "tolerance"), [(0.07, 0.08), (1e-9, 1e-5)])
def test_zeros_are_not_close_to_small_values_even_beside_large_ones(size, tolerance):
    expected = [np.full(3, size), 100.0]
    assert_close([np.full(3, size * (1 + tolerance / 2)), 100.0], expected, tolerance)
    with pytest.raises(AssertionError):
        assert_close([np.zeros(3), 100.0], expected, tolerance)


def test_a_floor_excuses_round_off_and_no_more():
    assert_close(1e-7, 0.0, floor=1)
    with pytest.raises(AssertionError):
        assert_close(1e-4, 0.0, floor=1)
