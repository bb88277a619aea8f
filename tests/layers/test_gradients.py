import jax
import jax.numpy as jnp
import pytest

from jaxdl import gradcheck
from jaxdl import layers as L
from tests.helpers import normal
from tests.layers.full_catalog import every_layer

KEY = jax.random.key(2)


@every_layer
def test_params_and_inputs_pass_the_checker(entry):
    net, batch, (params, state) = entry.net(), entry.batch(), entry.variables()
    floats = {
        name: x for name, x in zip(entry.names, batch.features, strict=True) if x.dtype.kind == "f"
    }

    def total(tree):
        inputs = dict(zip(entry.names, batch.features, strict=True)) | tree["inputs"]
        found, _ = net.apply(
            tree["params"], state, inputs, train=True, key=KEY, masks=batch.feature_masks
        )
        return (jnp.sin(found) * normal(*found.shape)).sum()

    report = gradcheck.check_function(total, {"params": params, "inputs": floats})
    assert report, str(report)
    assert report.checked == sum(leaf.size for leaf in jax.tree.leaves((params, floats)))


@pytest.mark.parametrize(
    "layer",
    [L.AutoEncoder(2, loss="binary_cross_entropy", l1=0.1)]
    + [
        L.VariationalAutoencoder(2, encoder=[], decoder=[2], distribution=name, num_samples=2)
        for name in ("gaussian", "bernoulli", "exponential")
    ],
)
def test_pretraining_losses_pass_the_checker(layer):
    x = jax.nn.sigmoid(normal(3, 3))
    report = gradcheck.check_pretrain_layer(layer, layer.init(KEY, x)[0], x, key=KEY)
    assert report, str(report)
