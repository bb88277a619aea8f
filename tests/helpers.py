import jax
import numpy as np


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """Leaf by leaf, relative to the size of the expected leaf. NaN is close to nothing."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), wanted in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert got.shape == wanted.shape, path
        scale = max(1.0, np.abs(wanted).max(initial=0))
        np.testing.assert_allclose(
            got, wanted, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=str(path)
        )


def assert_identical(actual, expected):
    assert_close(actual, expected, tolerance=0)


def out_and_gradients(f, *args):
    """The output of `f`, and its arguments' gradients for a fixed random cotangent."""

    def run(*args):
        out, pull_back = jax.vjp(f, *args)
        return out, pull_back(jax.tree.map(lambda o: normal(*o.shape, seed=9).astype(o.dtype), out))

    return jax.jit(run)(*args)
