"""Without an accelerator, a step can still be lowered for one."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import kernels as K
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl._util.sparse_rows import SparseRows

# Between them, these take every one of the CPU's convolution algorithms.
CONVOLUTIONS = [
    L.Conv2D(16, 3),
    L.Conv2D(32, 3, stride=2),
    L.Conv2D(32, 3),
    L.DepthwiseConv2D(3),
    L.Conv2D(32, 1),
    L.Conv2D(32, 3, groups=2),
]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(("dtype", "name"), [(None, "f32"), (jnp.bfloat16, "bf16")])
def test_a_training_step_lowers_to_native_convolutions(platform, dtype, name):
    layers = [part for conv in CONVOLUTIONS for part in (conv, L.BatchNorm(), L.Activation("relu"))]
    head = [L.MaxPool2D(2), L.Flatten(), L.Dropout(0.1), L.Output(10)]
    trainer = jaxdl.Trainer(jaxdl.Sequential(layers + head, compute_dtype=dtype), optax.adam(1e-3))
    batch = np.zeros((64, 32, 32, 3), np.float32), np.zeros(64, np.int32)
    leaves, structure = jax.tree.flatten(
        jax.eval_shape(trainer.pure_init, jax.random.key(0), batch)
    )

    def step(leaves, batch):
        return jax.tree.leaves(trainer.pure_step(structure.unflatten(leaves), batch))

    text = jax.export.export(jax.jit(step), platforms=[platform])(leaves, batch).mlir_module()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) == 3 * len(CONVOLUTIONS) - 1  # the images need no gradient
    assert all(f"x{name}>" in line.rpartition("->")[2] for line in convolutions)
    assert text.count("stablehlo.dot_general") == 3  # the output layer's


on_each = pytest.mark.parametrize("platform", ["cuda", "tpu"])


def ops(platform, f, *args):
    """How often each op stands in what `f` lowers to."""
    text = jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return collections.Counter(re.findall(r"stablehlo\.(\w+)", text))


def on_two_devices(f):
    mesh = Mesh(jax.devices()[:2], ("d",))
    return jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)


@on_each
def test_a_large_max_pool_needs_no_scatter(platform):
    gradient = jax.grad(lambda x: K.max_pool(x, 7, stride=3).sum())
    x = np.zeros((2, 16, 16, 4), np.float32)
    assert not ops(platform, gradient, x).keys() & {"scatter", "gather", "select_and_scatter"}
    assert ops("cpu", gradient, x)["scatter"]


@on_each
@pytest.mark.parametrize("after", [[], [L.MaxPool2D(2)]], ids=["alone", "pooled"])
@pytest.mark.parametrize(("synchronized", "collectives"), [(True, (1, 1)), (False, (0, 0))])
def test_batch_norm_waits_for_one_collective_each_way(platform, after, synchronized, collectives):
    net = jaxdl.Sequential([L.BatchNorm(synchronized=synchronized), *after])
    x = np.zeros((4, 4, 4, 2), np.float32)
    variables = (
        {"batch_norm_0": {"scale": np.ones(2, "f4"), "bias": np.ones(2, "f4")}},
        {"batch_norm_0": {"mean": np.ones(2, "f4"), "var": np.ones(2, "f4")}},
    )
    gradient = jax.grad(
        lambda x: (net.apply(*variables, x, train=True, axis_name="d")[0] ** 3).sum()
    )
    found = ops(platform, on_two_devices(gradient), x)
    assert (found["all_gather"], found["all_reduce"]) == collectives


@on_each
def test_sparse_rows_and_messages_need_no_loop(platform):
    trainer = jaxdl.Trainer(
        jaxdl.Sequential([L.Embedding(99, 4, sparse=True), L.Output(2)]), optax.sgd(0.1)
    )
    batch = np.zeros(16, np.int32), np.zeros(16, np.int32)
    ts = jax.eval_shape(trainer.pure_init, jax.random.key(0), batch)
    assert not ops(platform, trainer.pure_step, ts, batch)["while"]

    def encode(residual):
        return parallel.encode(residual, 1.0, capacity=16)

    assert not ops(platform, encode, np.zeros(4096, np.float32))["while"]
    assert ops("cpu", encode, np.zeros(4096, np.float32))["while"]


@on_each
def test_replicas_sum_sparse_rows_without_a_scatter(platform):
    arrays = np.zeros((4, 8), np.int32), np.zeros((4, 8, 2), np.float32)
    found = ops(platform, lambda ids, rows: SparseRows.summed(ids, rows, 99), *arrays)
    assert found["sort"]
    assert not found.keys() & {"scatter", "while"}
