"""A small model that uses every kernel, under each of JAX's transformations, against stock JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxdl import kernels as K
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64", "small_blocks")
SHAPES = {
    "full": (3, 3, 2, 3),
    "depthwise": (2, 2, 1, 3),
    "point": (1, 1, 3, 2),
    "scale": (3,),
    "last": (2,),
}
PARAMS = {name: normal(*shape, dtype=np.float64) for name, shape in SHAPES.items()}
X = normal(8, 7, 7, 2, dtype=np.float64)


def ours(p, x, axis_name=None, forward_mode=False):
    mode = {"forward_mode": forward_mode}
    norm = {"train": True, "axis_name": axis_name, **mode}
    x = K.conv2d(x, p["full"], **mode)
    x = K.batch_norm(x, *[p["scale"]] * 4, **norm).out
    x = K.max_pool(x, 3, stride=2, padding="SAME", **mode)
    x = K.conv2d(jnp.tanh(x), p["depthwise"], groups=3, **mode)
    x = K.conv2d(K.avg_pool(x, 2, stride=1, **mode), p["point"], **mode)
    x = K.batch_norm_max_pool(x, *[p["last"]] * 4, 2, **norm).out
    loss = jnp.sin(x).mean()
    return loss if axis_name is None else lax.pmean(loss, axis_name)


def stock(p, x):
    def conv(x, w):
        numbers = ("NHWC", "HWIO", "NHWC")
        groups = x.shape[3] // w.shape[2]
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, groups)

    def norm(x, scale):
        scale = scale[None, None, None]
        return jax.nn.standardize(x, (0, 1, 2), epsilon=1e-5) * scale + scale

    def max_pool(x, size, padding):
        return lax.reduce_window(x, -np.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), padding)

    x = conv(jnp.tanh(max_pool(norm(conv(x, p["full"]), p["scale"]), 3, "SAME")), p["depthwise"])
    x = conv(lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1,) * 4, "VALID") / 4, p["point"])
    return jnp.sin(max_pool(norm(x, p["last"]), 2, "VALID")).mean()


def gradient_norm(f):
    return lambda p, x: sum(jnp.square(g).sum() for g in jax.grad(f)(p, x).values())


def in_scan(f):
    return lambda p, x: lax.scan(
        lambda total, x: (total + f(p, x), None), 0.0, x.reshape(2, 4, 7, 7, 2)
    )[0]


TRANSFORMS = {
    "grad": lambda f: jax.value_and_grad(f, (0, 1)),
    "vmap over data": lambda f: (
        lambda p, x: jax.vmap(jax.grad(f), (None, 0))(p, jnp.stack([x, -x]))
    ),
    "grad of vmap over params": lambda f: jax.grad(
        lambda p, x: jax.vmap(f, (0, None))(
            jax.tree.map(lambda a: jnp.stack([a, a**2]), p), x
        ).sum()
    ),
    "scan": lambda f: jax.grad(in_scan(f)),
    "remat": lambda f: jax.grad(jax.checkpoint(f)),
    "grad of grad": lambda f: jax.grad(gradient_norm(f)),
    "jvp of grad": lambda f: lambda p, x: jax.jvp(lambda p: jax.grad(f)(p, x), (p,), (p,)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformation(name):
    transform = TRANSFORMS[name]
    assert_close(jax.jit(transform(ours))(PARAMS, X), jax.jit(transform(stock))(PARAMS, X), 1e-9)


def test_forward_mode():
    def tangent(f):
        return jax.jit(lambda *args: jax.jvp(f, args, args))(PARAMS, X)

    assert_close(tangent(functools.partial(ours, forward_mode=True)), tangent(stock), 1e-9)
    with pytest.raises(TypeError, match="custom_vjp"):
        tangent(ours)


@pytest.mark.parametrize("how", ["pmap", "shard_map", "grad of shard_map"])
def test_across_devices(how):
    loss = functools.partial(ours, axis_name="d")
    mesh = Mesh(np.array(jax.devices()), ("d",))
    sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    if how == "pmap":
        mapped = jax.pmap(
            lambda *a: lax.pmean(jax.grad(loss)(*a), "d"), "d", in_axes=(None, 0), out_axes=None
        )
        found = mapped(PARAMS, X.reshape(4, 2, 7, 7, 2))
    else:
        f = sharded(jax.grad(loss)) if how == "shard_map" else jax.grad(sharded(loss))
        found = jax.jit(f)(PARAMS, X)
    assert_close(found, jax.jit(jax.grad(stock))(PARAMS, X), 1e-9)
