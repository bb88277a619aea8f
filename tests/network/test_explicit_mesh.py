import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxdl
from jaxdl import layers as L
from tests.helpers import assert_close, normal

KEY = jax.random.key(0)
# A gather, a loop, a convolution and a guarded layer: JAX cannot infer their shardings.
NET = jaxdl.Sequential(
    [
        L.Embedding(6, 2),
        L.PositionEmbedding(3),
        L.SimpleRNN(2),
        L.Conv1D(2, 2, use_bias=False),
        L.BatchNorm(),
        L.Lambda(jax.numpy.sin),
        L.Output(3),
    ]
)
IDS = np.arange(24).reshape(8, 3) % 5
BATCH = jaxdl.MultiDataSet(IDS, IDS % 3, feature_masks=IDS > 0, row_mask=np.arange(8) < 7)


@pytest.fixture
def mesh():
    return jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))


def test_a_sharded_batch_gives_the_same_loss_gradients_and_outputs(mesh):
    shapes = jax.eval_shape(lambda: NET.init(KEY, BATCH))
    params, state = jax.tree.map(lambda leaf: normal(*leaf.shape) ** 2, shapes)

    @jax.jit
    def run(params, batch):
        loss = jax.value_and_grad(NET.loss, has_aux=True)(params, state, batch)
        return loss, NET.apply(params, state, batch, train=True)[0]

    expected = run(params, BATCH)
    with jax.set_mesh(mesh):
        found = run(params, jax.device_put(BATCH, NamedSharding(mesh, PartitionSpec("rows"))))
    assert found[1].sharding.spec[0] == "rows"
    assert_close(found, expected, 1e-4)


def test_simple_layers_need_neither_jit_nor_a_mesh_context(mesh):
    x = normal(4, 2)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))
    assert_close(jaxdl.Sequential([L.Scale(2)]).apply({}, {}, sharded)[0], 2 * x)
