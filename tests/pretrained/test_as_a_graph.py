"""What works on any network works on a pretrained one, with adapters or without."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel, stats
from jaxdl._util import paths
from tests.helpers import assert_close, assert_identical
from tests.pretrained.checkpoints import VOCABULARY, logits, write

IDS = np.random.default_rng(0).integers(0, VOCABULARY, (8, 6))
TEXT = IDS[:, :-1], IDS[:, 1:]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jaxdl.from_pretrained(write(tmp_path_factory.mktemp("gpt2")))


def fit(model, data=TEXT, **options):
    options |= {"params": model.params, "state": model.state, "batch_size": 8, "progress": False}
    result = jaxdl.fit(model.net, optax.sgd(0.5), data, epochs=3, **options)
    return dataclasses.replace(model, params=result.params)


def changed(before, after):
    before, after = (paths.flatten(jax.device_get(model.params)) for model in (before, after))
    return {path for path in before if (before[path] != after[path]).any()}


def test_it_is_saved_and_loaded_with_no_custom_code(model, tmp_path):
    jaxdl.save(tmp_path, model.net, model.params, model.state)
    loaded = jaxdl.load(tmp_path)
    assert loaded.net == model.net
    assert_identical(loaded.params, model.params)


def test_a_new_head_trains_on_a_frozen_trunk(model):
    net = model.net.cut("norm").freeze("*").extend(L.LastTimeStep(), L.Output(2, name="head"))
    fresh = jax.tree.map(
        lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(net.init, jax.random.key(0), IDS)
    )
    start = jaxdl.Model(net, *jaxdl.load_weights(net, *fresh, model.params, allow_missing="head"))
    assert changed(start, fit(start, (IDS, IDS[:, -1] % 2))) == {"head/kernel", "head/bias"}


def test_the_checker_passes_it(model):
    batch = IDS[:1, :3], IDS[:1, 1:4]
    assert jaxdl.gradcheck.check_gradients(model.net, model.params, {}, batch, directions=1)


@pytest.mark.slow
def test_adapters_train_alike_when_sharded_and_watched_and_then_generate(model, tmp_path):
    start = model.lora("*/query/kernel", "*/value/kernel", "*/mlp/dense_0/kernel", rank=2)
    tuned = fit(start)
    assert changed(start, tuned) == {p for p in paths.flatten(start.params) if "/lora/" in p}

    mesh, rules = (
        jax.make_mesh((2, 2), ("data", "model")),
        {"*/mlp/dense_0/kernel": P(None, "model")},
    )
    listener = stats.StatsListener(tmp_path, stats.StatsConfig(reporting_frequency=1))
    sharded = fit(start, strategy=parallel.Sharded(mesh=mesh, rules=rules), listeners=[listener])
    assert_close(sharded.params, tuned.params, 1e-4)
    assert sharded.params["block_0"]["mlp"]["dense_0"]["kernel"].sharding.spec[1] == "model"
    assert set(stats.read(tmp_path)[-1].gradients) == changed(start, tuned)
    merged = tuned.merge_lora()
    assert_close(sharded.merge_lora().params, merged.params, 1e-4)

    texts = (
        jaxdl.generate(m.net, m.params, {}, [[3, 1], [4]], max_new_tokens=6)
        for m in (tuned, merged)
    )
    np.testing.assert_array_equal(*texts)


def test_it_generates_its_likeliest_tokens(model):
    ids = [3, 1]
    for _ in range(5):
        ids.append(logits(ids)[-1].argmax())
    assert (
        list(jaxdl.generate(model.net, model.params, {}, [ids[:2]], max_new_tokens=5)[0]) == ids[2:]
    )
