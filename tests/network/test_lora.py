"""Model.lora and merge_lora, on networks of any layers."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl._util import paths
from tests.helpers import assert_close, assert_identical, normal
from tests.layers.catalog import LinenBlock
from tests.layers.full_catalog import NnxBlock

KEY = jax.random.key(0)
X, Y = normal(8, 5, 6), np.arange(8) % 3


def initialised(net, x):
    """With random weights from NumPy, which need no compiling."""
    shapes = jax.eval_shape(net.init, KEY, x)
    params, state = jax.tree.map(lambda leaf: 0.4 * normal(*leaf.shape), shapes)
    return jaxdl.Model(net, params, jax.tree.map(abs, state))


@functools.cache
def base():
    layers = [L.SelfAttention(2, dropout=0.5), L.BatchNorm(), L.Dense(7, l2=1.0)]
    return initialised(jaxdl.Sequential([*layers, L.GlobalAvgPool(name="pool"), L.Output(3)]), X)


@functools.cache
def adapted():
    return base().lora("*/query/kernel", "dense_0", rank=2, alpha=6)


@pytest.mark.slow
def test_a_change_of_options_keeps_the_adapters_and_what_is_frozen():
    model = adapted()
    half = model.net.replace(compute_dtype="bfloat16", remat="dense_0")
    assert half.frozen_paths == model.net.frozen_paths != ()
    assert half.apply(model.params, model.state, X)[0].dtype == "bfloat16"
    assert half.replace(remat=()).compute_dtype == "bfloat16"
    assert half.replace(compute_dtype=None, remat=()) == model.net != half
    with pytest.raises(ValueError, match="dense_9"):
        half.replace(remat="dense_9")


def moved(model):
    """As if it had been trained."""

    def move(keys, leaf):
        return normal(*leaf.shape) if paths.path_of(keys).endswith("_b") else leaf

    return dataclasses.replace(model, params=jax.tree.map_with_path(move, model.params))


def outputs(model, x=X, **options):
    return jax.jit(functools.partial(model.net.apply, **options))(model.params, model.state, x)[0]


def trainable(net):
    return {node.path: node.trainable for node in net.summary(X).nodes if node.trainable}


def test_new_adapters_change_nothing_and_are_all_that_summary_counts_as_trainable():
    assert_close(outputs(adapted()), outputs(base()))
    summary, added = adapted().net.summary(X), 2 * (6 + 6) + 2 * (6 + 7)
    assert summary.trainable_params == added
    assert summary.total_params == base().net.summary(X).total_params + added
    assert "frozen, 26 in adapters" in str(summary)
    assert (
        paths.shape_differences(jax.eval_shape(adapted().net.init, KEY, X)[0], adapted().params)
        == []
    )


def test_merging_follows_the_formula_and_gives_back_the_network():
    tuned = moved(adapted())
    merged, dense = tuned.merge_lora(), tuned.params["dense_0"]
    change = 3 * np.asarray(dense["lora"]["kernel_a"]) @ dense["lora"]["kernel_b"]
    assert_close(merged.params["dense_0"]["kernel"], dense["kernel"] + change)
    assert merged.net == base().net != tuned.net
    assert jax.tree.structure(merged.params) == jax.tree.structure(base().params)
    assert_close(outputs(merged), outputs(tuned))


@pytest.mark.slow
def test_only_adapters_train_and_a_run_resumes(tmp_path):
    model, seen = adapted(), []
    adam = optax.adamw(0.05)
    spy = optax.GradientTransformation(lambda p: seen.append(p) or adam.init(p), adam.update)
    options = {"params": model.params, "state": model.state, "batch_size": 8, "progress": False}
    whole = jaxdl.fit(model.net, spy, (X, Y), epochs=4, **options)
    assert {path.split("/")[1] for path in paths.flatten(seen[0])} == {"lora"}
    before, after = paths.flatten(model.params), paths.flatten(whole.params)
    assert all((before[path] != after[path]).any() == ("/lora/" in path) for path in before)
    assert_identical(whole.state, model.state)

    options["checkpoint_dir"] = tmp_path
    jaxdl.fit(model.net, adam, (X, Y), epochs=2, **options)
    assert_close(jaxdl.fit(model.net, adam, (X, Y), epochs=4, **options).params, whole.params)
    other = base().lora("*/query/kernel", "dense_0", rank=2, alpha=1)
    with pytest.raises(ValueError, match="scale was 3.0 and is now 0.5"):
        jaxdl.fit(other.net, adam, (X, Y), epochs=5, **options)


def test_dropout_stays_on_unless_its_layer_is_frozen():
    def noisy(model):
        return not np.allclose(outputs(model, train=True, key=KEY), outputs(model), atol=1e-5)

    assert noisy(adapted())
    assert not noisy(dataclasses.replace(adapted(), net=adapted().net.freeze("self_attention_0")))


def test_the_later_of_freeze_and_lora_decides():
    frozen = dataclasses.replace(base(), net=base().net.freeze("*"))
    assert trainable(frozen.lora("dense_0", rank=1).net) == {"dense_0": 13}
    assert frozen.lora("dense_0").merge_lora().net == frozen.net
    assert trainable(adapted().net.freeze("dense_0")) == {"self_attention_0": 24}


def test_adapters_survive_cutting_and_nesting_and_a_new_head_trains():
    trunk = adapted().net.cut("pool")
    expected = {"self_attention_0": 24, "dense_0": 26, "head": 16}
    assert trainable(trunk.extend(L.Output(2, name="head"))) == expected
    outer = jaxdl.Graph(["x"], {"trunk": (trunk, "x"), "head": (L.Output(2), "trunk")}, ["head"])
    assert trainable(outer.freeze("trunk/self*")) == {"trunk/dense_0": 26, "head": 16}
    assert trainable(jaxdl.Sequential([outer]).freeze("*")) == {}
    model = initialised(outer, X)
    merged = model.merge_lora()
    assert merged.net.nodes["trunk"][0] == base().net.cut("pool")
    assert_close(outputs(merged), outputs(model))


def test_it_is_saved_with_its_adapters(tmp_path):
    tuned = moved(adapted())
    jaxdl.save(tmp_path, tuned.net, tuned.params, tuned.state)
    loaded = jaxdl.load(tmp_path)
    assert loaded.net == tuned.net
    assert_identical(loaded.merge_lora().params, tuned.merge_lora().params)
    with pytest.raises(ValueError, match="lack 'query/kernel' with an adapter of rank 2"):
        jaxdl.save(tmp_path, tuned.net, base().params, base().state)
    with pytest.raises(ValueError, match="lora/query/kernel_a' is not expected"):
        jaxdl.save(tmp_path, base().net, tuned.params, tuned.state)


def test_the_checker_checks_the_adapters_and_passes_over_the_rest():
    tuned = moved(adapted())
    report = jaxdl.gradcheck.check_gradients(tuned.net, tuned.params, tuned.state, (X[:2], Y[:2]))
    assert report
    assert all(("/lora/" in leaf.path) == (leaf.skip_reason != "frozen") for leaf in report.leaves)


@dataclasses.dataclass(frozen=True)
class Own(L.Layer):
    def init(self, key, x):
        return {"w": jax.random.normal(key, (x.shape[-1], 3))}, {}

    def apply(self, params, state, ctx, x):
        return L.Result(x @ params["w"])


@pytest.mark.slow
def test_every_kind_of_kernel_gets_the_gradient_of_the_merged_one():
    images = [L.Conv2D(4, 3, stride=2), L.BatchNorm(), L.Conv2D(4, 1, groups=2)]
    images += [L.Conv2DTranspose(3, 2), L.SeparableConv2D(4, 1)]
    sequences = [
        L.Reshape((-1, 4)),
        L.Conv1D(3, 2),
        L.Bidirectional(L.GRU(2)),
        L.GlobalAvgPool(),
        L.Dense(3),
        Own(),
    ]
    rest = [L.Flax(NnxBlock()), L.Flax(LinenBlock()), L.Shared("own_0"), L.Output(3)]
    x = normal(8, 4, 4, 2)
    tuned = moved(initialised(jaxdl.Sequential([*images, *sequences, *rest]), x).lora("*", rank=2))

    def gradients(model):
        def loss(params):
            return model.net.loss(params, model.state, (x, Y), train=False)[0]

        return paths.flatten(jax.device_get(jax.jit(jax.grad(loss))(model.params)))

    found, full, values = (
        gradients(tuned),
        gradients(tuned.merge_lora()),
        paths.flatten(tuned.params),
    )
    kernels = [path.removesuffix("_b") for path in found if path.endswith("_b")]
    assert len(kernels) == sum(leaf.ndim > 1 for leaf in full.values())
    assert not any(found[path].any() for path in full)
    for path in kernels:
        whole, a, b = full[path.replace("/lora/", "/")], values[f"{path}_a"], values[f"{path}_b"]
        rows = np.reshape(a, (-1, 2)).T @ whole.reshape(-1, b.shape[1])
        assert_close((found[f"{path}_a"], found[f"{path}_b"]), (whole @ b.T, rows), 1e-4)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(L.Dense(64), (9, 64)), (L.Conv2D(64, 3), (6, 6, 64)), (L.Output(64, loss="mse"), (9, 64))],
)
def test_no_gradient_the_size_of_a_kernel_is_computed(layer, shape):
    x = normal(8, *shape)
    plain = initialised(jaxdl.Sequential([layer]), x)

    def flops(model):
        def gradients(params):
            return jax.grad(lambda p: (model.net.apply(p, {}, x)[0] ** 2).sum())(params)

        return jax.jit(gradients).lower(model.params).compile().cost_analysis()["flops"]

    assert flops(plain.lora("*", rank=1)) < 0.7 * flops(plain)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: base().lora(), "takes globs"),
        (lambda: base().lora("dense_0/bias"), "matches no kernel.*Did you mean 'dense_0/kernel'"),
        (lambda: base().lora("*", rank=0), "rank must be a positive int"),
        (lambda: base().lora("*", alpha=0), "alpha must be a positive number"),
        (lambda: base().merge_lora(), "no adapters"),
        (lambda: adapted().lora("*"), "merge_lora"),
        (lambda: adapted().net.apply(base().params, base().state, X), "self_attention_0.*adapter"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
