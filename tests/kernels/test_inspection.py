import jax
import numpy as np
from jax import lax

from jaxdl import kernels as K

X, W = np.ones((2, 8, 8, 3), "f4"), np.ones((3, 3, 3, 4), "f4")
FLOPS = 2 * (2 * 4 * 4 * 4) * (3 * 3 * 3)


def model(w, x):
    return K.max_pool(K.conv2d(x, w, stride=2), 2).sum()


def test_lists_shapes_algorithms_and_flops():
    conv, pool = K.explain(model, W, X)
    assert (conv.op, conv.algorithm, conv.flops) == ("conv2d", "few_channels", FLOPS)
    assert (conv.input_shapes, conv.output_shape) == ((X.shape, W.shape), (2, 4, 4, 4))
    assert (pool.op, pool.output_shape) == ("max_pool", (2, 2, 2, 4))


def test_shows_only_the_backward_passes_that_are_needed():
    def convolutions(argnums):
        calls = K.explain(jax.grad(model, argnums), W, X)
        return {call.op: call.flops for call in calls if "conv" in call.op}

    assert convolutions(0) == {"conv2d": FLOPS, "conv2d_backward_filter": FLOPS}
    assert convolutions(1) == {"conv2d": FLOPS, "conv2d_backward_data": FLOPS}


def test_gradients_that_share_a_program_are_listed_apart():
    x, w, dout = (8, 16, 16, 32), (3, 3, 32, 48), (8, 16, 16, 48)
    gradients = jax.grad(lambda x, w: K.conv2d(x, w).sum(), (0, 1))
    _, *calls = K.explain(gradients, np.ones(x, "f4"), np.ones(w, "f4"))
    flops = 2 * np.prod(dout) * 9 * 32
    assert [(c.op, c.input_shapes, c.output_shape, c.flops) for c in calls] == [
        ("conv2d_backward_data", (w, dout), x, flops),
        ("conv2d_backward_filter", (x, dout), w, flops),
    ]


def test_sees_through_warm_caches_scan_and_vmap():
    jitted, stacked = jax.jit(model), np.stack([X] * 5)
    jitted(W, X)
    once = K.explain(jitted, W, X).flops
    assert once == FLOPS + 4 * 32
    assert K.explain(lambda xs: lax.map(lambda x: jitted(W, x), xs), stacked).flops == 5 * once
    assert K.explain(jax.vmap(jitted, (None, 0)), W, stacked).flops == 5 * once


def test_accelerators_and_printing():
    text = str(K.explain(model, W, X, platform="gpu"))
    assert "vendor" in text
    assert f"{FLOPS:,}" in text
