"""Freezing params by their paths, and taking the trained module back."""

import dataclasses
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdl
from jaxdl import gradcheck, parallel
from jaxdl import layers as L
from jaxdl._util import paths
from tests.helpers import assert_close, assert_identical, normal
from tests.layers.catalog import LinenBlock
from tests.layers.full_catalog import NnxBlock

KEY, X = jax.random.key(0), normal(8, 3)
DATA = X, normal(8, 2)
MODULES = {
    "linen": L.Flax(LinenBlock(), name="linen"),
    "nnx": L.Flax(NnxBlock(), name="nnx"),
    "eqx": L.Equinox(eqx.nn.MLP(3, 3, 4, 1, jax.nn.tanh, key=KEY), name="eqx"),
}
WHOLE = jaxdl.Sequential([*MODULES.values(), L.Output(2, loss="mse", name="head")])
NET = WHOLE.freeze("linen/Dense_0", "nnx/*/scale", "eqx/layers/0", "head/bias")
FROZEN = {"linen/Dense_0/kernel", "nnx/layers/1/scale", "head/bias"}
FROZEN |= {"eqx/layers/0/weight", "eqx/layers/0/bias"}
PLAIN = jaxdl.Sequential([L.Dense(4), L.Dense(2, name="last")])


@pytest.fixture(scope="module")
def start():
    return jax.tree.map(lambda a: np.asarray(a) + 0.1, jax.jit(NET.init)(KEY, X))


def fit(start, net=NET, steps=2, optimizer=None, **options):
    optimizer = optimizer or optax.adamw(0.1, weight_decay=0.5)
    options |= {"params": start[0], "state": start[1], "steps": steps, "progress": False}
    result = jaxdl.fit(net, optimizer, DATA, **options)
    return result.params, result.state


@pytest.fixture(scope="module")
def trained(start):
    return fit(start)


def unchanged(before, after):
    after = paths.flatten(after)
    return {path for path, leaf in paths.flatten(before).items() if (leaf == after[path]).all()}


def test_frozen_params_neither_move_nor_reach_the_optimiser(start, trained):
    assert unchanged(start[0], trained[0]) == FROZEN
    assert not unchanged(start[1], trained[1])
    seen = set()
    spy = optax.GradientTransformation(
        lambda params: seen.update(paths.flatten(params)), optax.identity().update
    )
    jaxdl.Trainer(NET, spy).init(KEY, DATA, params=start[0], state=start[1])
    assert seen == paths.flatten(start[0]).keys() - FROZEN
    summary = NET.summary(X)
    assert summary.total_params - summary.trainable_params == 9 + 3 + 16 + 2
    assert "16 frozen" in repr(summary)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [parallel.Sharded(), parallel.ThresholdSharing()])
def test_under_strategies(start, strategy):
    assert unchanged(start[0], fit(start, strategy=strategy)[0]) >= FROZEN


@pytest.mark.slow
def test_checkpoints_and_the_checker(start, trained, tmp_path):
    fit(start, steps=1, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="frozen was"):
        fit(start, NET.freeze("head/kernel"), checkpoint_dir=tmp_path)
    assert_identical(fit(start, checkpoint_dir=tmp_path), trained)
    net = WHOLE.freeze("*/kernel")
    report = gradcheck.check_gradients(net, *start, DATA)
    assert report, str(report)
    assert report.checked == net.summary(X).trainable_params


def test_saving(start, tmp_path):
    jaxdl.save(tmp_path, NET, *start)
    custom = {f"{name}.module": layer.module for name, layer in MODULES.items()}
    assert jaxdl.load(tmp_path, custom=custom).net == NET


def test_the_stored_sample_stays_frozen():
    """Never write it again."""
    model = jaxdl.load(Path(__file__).parents[1] / "stored/frozen-1", custom=[nn.Dense(2)])
    assert model.net.frozen_paths == ("flax_0/*/bias", "flax_0/bias", "output_0/bias")
    assert model.net.summary(X).trainable_params == 3 * 2 + 2 * 2


def test_frozen_params_get_no_gradient_and_add_no_penalty():
    net = jaxdl.Sequential([L.SimpleRNN(2, l2=1.0, name="it"), L.Loss("mse", loss_weight=0)])
    x = normal(2, 3, 2)
    params, state = jax.jit(net.init)(KEY, x)
    of_loss = jax.value_and_grad(lambda p: net.freeze("it/kernel").loss(p, state, (x, x))[0])
    loss, grads = jax.jit(of_loss)(params)
    assert_close(loss, np.square(params["it"]["recurrent_kernel"]).sum() / 2)
    assert not grads["it"]["kernel"].any()


def test_paths_follow_nesting_cutting_and_extending():
    inner = PLAIN.freeze("*bias")
    assert inner.frozen_paths == ("dense_0/bias", "last/bias")
    assert inner == PLAIN.freeze("last/bias", "dense_0/bias") != PLAIN
    assert inner.cut("dense_0").extend(L.Dense(2, name="last")).frozen_paths == ("dense_0/bias",)
    assert inner.freeze("last").frozen_paths == ("dense_0/bias", "last")
    outer = jaxdl.Sequential([inner, L.Dense(3), L.Shared("sequential_0")]).freeze("*/last/kernel")
    frozen = ("dense_0/bias", "last/bias", "last/kernel")
    assert outer.frozen_paths == tuple(f"sequential_0/{path}" for path in frozen)


def test_a_glob_that_names_a_layer_names_no_params():
    net = jaxdl.Sequential([L.Dense(3, name="layers"), MODULES["eqx"]])
    assert net.freeze("*layers*").frozen_paths == ("layers",)


def test_tables_and_adapters():
    ids = np.arange(4)
    sparse = jaxdl.Sequential([L.Embedding(4, 2, sparse=True), L.Output(4)]).freeze("*/embedding")
    with pytest.raises(ValueError, match=r"no Embedding\(sparse=True\) is trained"):
        jaxdl.Trainer(sparse, optax.sgd(1), sparse_optimizer=optax.sgd(1))
    tied = jaxdl.Sequential([L.Embedding(4, 2, name="it"), L.Output(4, tied_to="it")])
    loss = jax.grad(lambda p: tied.freeze("it/embedding").loss(p, {}, (ids, ids))[0])
    assert not jax.jit(loss)(tied.init(KEY, ids)[0])["it"]["embedding"].any()
    adapted = jaxdl.Model(PLAIN, *PLAIN.init(KEY, X)).lora("last/kernel", rank=1).net
    assert adapted.freeze("*_a").summary(X).trainable_params == 2


def test_a_glob_that_names_nothing(start):
    for net, glob, meant in [
        (PLAIN, "*/kernal", "last/kernel"),
        (WHOLE, "eqx/layer/0/weight", "eqx/layers/0/weight"),
    ]:
        with pytest.raises(ValueError, match=f"no layer and no param.*Did you mean '{meant}'"):
            net.freeze(glob)
    linen = jaxdl.Sequential([L.Flax(nn.Dense(2), name="it"), L.Loss("mse")])
    late = jaxdl.Sequential([PLAIN, linen.freeze("it/bias", "*/kernal")])
    with pytest.raises(ValueError, match="'./kernal' matches no layer and no param.*it/kernel"):
        late.init(KEY, X)
    with pytest.raises(ValueError, match="'linen/Dense_1' matches no"):
        WHOLE.freeze("linen/Dense_1").loss(*start, DATA)


def test_the_trained_modules_come_back(start, trained):
    params, state = trained
    expected = jax.jit(NET.forward)(params, state, X).activations
    linen, own, mlp = (layer.module_from(params, state) for layer in MODULES.values())
    own.eval()
    with jax.numpy_rank_promotion("allow"):
        assert_close(linen(X, train=False), expected["linen"])
        assert_close(own(expected["linen"]), expected["nnx"])
    assert_close(jax.vmap(mlp)(expected["nnx"]), expected["eqx"])
    assert_identical(*(nnx.state(m, nnx.Param) for m in (MODULES["nnx"].module, NnxBlock())))
    unnamed = dataclasses.replace(MODULES["eqx"], name=None)
    assert unnamed.module_from(params, state) == unnamed.module_from(params["eqx"], {}) == mlp
    given = L.Flax(LinenBlock()).module_from(params["linen"], state["linen"])
    assert_identical(given.variables, linen.variables)


def test_mistakes_in_taking_a_module_back(start):
    (params, state), layer = start, L.Flax(NnxBlock())
    with pytest.raises(ValueError, match=r"not fit the state of Flax\(NnxBlock\).*'layers/1/mean'"):
        layer.module_from(params["nnx"], {})
    with pytest.raises(ValueError, match="could be any of a, b"):
        layer.module_from({"a": params["nnx"], "b": params["nnx"]}, {})
    with pytest.raises(TypeError, match="takes the dicts"):
        layer.module_from(params, None)
    adapted = jaxdl.Model(WHOLE, params, state).lora("nnx/*/kernel", rank=1)
    with pytest.raises(ValueError, match="merge_lora"):
        MODULES["nnx"].module_from(adapted.params, adapted.state)
