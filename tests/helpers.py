import jax
import numpy as np


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def sweep(examples):
    """For costly examples: a third of them, and all under `--hypothesis-profile=full`, as in CI."""
    from hypothesis import settings  # `make check-accelerator` uses this module without it

    full = settings.get_current_profile_name() == "full"
    return settings(max_examples=examples if full else examples // 3)


def assert_close(actual, expected, tolerance=1e-5, *, floor=0.0):
    """Leaf by leaf, relative to the expected leaf's largest entry. NaN is close to nothing.

    A leaf that is zero but for round-off has no size of its own. For such trees give as `floor`
    the size of the terms that cancel: no leaf is then taken to be smaller.
    """
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), wanted in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert got.shape == wanted.shape, path
        scale = max(floor, np.abs(wanted).max(initial=0))
        np.testing.assert_allclose(
            got, wanted, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=str(path)
        )


def assert_identical(actual, expected):
    assert_close(actual, expected, tolerance=0)


def out_and_gradients(f, *args, jit=jax.jit):
    """The output of `f`, and its arguments' gradients for a fixed random cotangent."""

    def run(*args):
        out, pull_back = jax.vjp(f, *args)
        return out, pull_back(jax.tree.map(lambda o: normal(*o.shape, seed=9).astype(o.dtype), out))

    return jit(run)(*args)
