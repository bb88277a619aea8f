"""NumPy's figures for an array, in float64."""

import numpy as np


def assert_describes(summary, array, rtol=1e-5):
    values = np.asarray(array).astype("float64").ravel()
    finite = values[np.isfinite(values)]
    assert (summary.count, summary.non_finite) == (finite.size, values.size - finite.size)
    assert sum(summary.histogram) == finite.size
    if not finite.size:
        assert np.isnan([summary.mean, summary.std, summary.min, summary.max]).all()
        return
    slack = rtol * np.abs(finite).max()
    np.testing.assert_allclose(
        np.float64([summary.mean, summary.std, summary.mean_magnitude, summary.min, summary.max]),
        [finite.mean(), finite.std(), np.abs(finite).mean(), finite.min(), finite.max()],
        rtol=rtol,
        atol=slack / 10,
    )
    np.testing.assert_allclose(summary.zeros, (finite == 0).mean(), rtol=1e-6)
    if finite.min() == finite.max():
        assert max(summary.histogram) == finite.size
        return
    # Only a value within rounding of an edge may be in another bin than NumPy's.
    counts, edges = np.histogram(finite, len(summary.histogram))
    np.testing.assert_allclose(summary.edges, edges, atol=slack)
    on_edge = (np.abs(finite[:, None] - edges[None, 1:]) <= slack).sum(0)
    assert (np.abs(np.cumsum(np.asarray(summary.histogram) - counts)) <= on_edge).all()
