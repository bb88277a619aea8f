"""The checker, the kernels, threshold sharing and the Recorder together, without the engine."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax

from jaxdl import gradcheck, kernels, parallel, stats
from tests.helpers import assert_close, normal

DEVICES, STEPS, EVERY = 4, 40, 10
IMAGES = normal(32, 4, 4, 1)
LABELS = (IMAGES.mean((1, 2, 3)) > 0).astype(np.int32)
SHARDS = IMAGES.reshape(DEVICES, -1, 4, 4, 1), LABELS.reshape(DEVICES, -1)
FILTERS, HEAD = normal(3, 3, 1, 3) / 3, normal(12, 2) / 3
TX = optax.chain(optax.adam(0.05), parallel.threshold_sharing("devices", threshold=0.05))
SIZE = stats.Measures.only(mean_magnitude=True)
CONFIG = stats.StatsConfig(
    reporting_frequency=EVERY, parameters=SIZE, gradients=SIZE, updates=SIZE, activations=False
)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def first_loss_and_mean():
    """In stock JAX, on all rows at once."""
    x = lax.conv_general_dilated(
        IMAGES, FILTERS, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    pooled = jax.nn.standardize(x, (0, 1, 2)).reshape(-1, 2, 2, 2, 2, 3).max((2, 4))
    return cross_entropy(jnp.tanh(pooled).reshape(-1, 12) @ HEAD, LABELS), x.mean((0, 1, 2))


def replicated(tree):
    return jax.tree.map(lambda a: np.stack([a] * DEVICES) if eqx.is_array(a) else a, tree)


def assert_trained_and_recorded(run, losses, params, paths):
    assert_close(losses[0], first_loss_and_mean()[0])
    assert losses[-1] < losses[0] / 2
    for stack in jax.device_get(jax.tree.leaves(params)):
        assert len({replica.tobytes() for replica in stack}) == 1

    reports = stats.read(run)
    assert [report.step for report in reports] == list(range(0, STEPS, EVERY))
    assert_close([report.loss for report in reports], losses[::EVERY])
    assert set(reports[0].parameters) == set(reports[0].updates) == paths
    assert_close(reports[0].parameters["filters"].mean_magnitude, abs(FILTERS).mean())
    assert 0 < reports[-1].sharing["bytes_sent"] < FILTERS.nbytes + HEAD.nbytes


class NNXModel(nnx.Module):
    def __init__(self):
        self.filters = nnx.Param(FILTERS)
        self.scale, self.bias = nnx.Param(np.ones(3, "f4")), nnx.Param(np.zeros(3, "f4"))
        self.mean, self.var = nnx.BatchStat(jnp.zeros(3)), nnx.BatchStat(jnp.ones(3))
        self.head = nnx.Linear(12, 2, kernel_init=lambda *_: HEAD, use_bias=False, rngs=nnx.Rngs(0))

    def __call__(self, x, axis_name=None):
        x = kernels.conv2d(x, self.filters[...])
        variables = (v[...] for v in (self.scale, self.bias, self.mean, self.var))
        normed = kernels.batch_norm(x, *variables, train=True, axis_name=axis_name)
        self.mean.set_value(normed.running_mean)
        self.var.set_value(normed.running_var)
        return self.head(jnp.tanh(kernels.max_pool(normed.out, 2)).reshape(len(x), -1))


def test_from_a_flax_nnx_loop(tmp_path):
    graph, params, state = nnx.split(NNXModel(), nnx.Param, nnx.BatchStat)

    def loss_of(params, state, x, y, axis_name=None):
        model = nnx.merge(graph, params, state, copy=True)
        return cross_entropy(model(x, axis_name), y), nnx.state(model, nnx.BatchStat)

    report = gradcheck.check_function(lambda p: loss_of(p, state, IMAGES, LABELS)[0], params)
    assert report, str(report)
    assert report.checked == FILTERS.size + 6 + HEAD.size

    def step(number, params, state, opt_state, x, y):
        ahead = parallel.lookahead(params, opt_state)
        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(
            ahead, state, x, y, "devices"
        )
        updates, opt_state = TX.update(grads, opt_state, params)
        trees = {"params": params, "grads": grads, "updates": updates}
        sharing = parallel.sharing_figures(opt_state)
        recorder.record(number, loss, **trees, sharing=sharing, axis_name="devices")
        return (optax.apply_updates(params, updates), state, opt_state), loss

    replicas, losses = replicated((params, state, TX.init(params))), []
    with stats.Recorder(tmp_path, CONFIG) as recorder:
        compiled = jax.pmap(step, "devices")
        for number in range(STEPS):
            replicas, loss = compiled(np.full(DEVICES, number, "i4"), *replicas, *SHARDS)
            losses.append(np.asarray(loss).mean())
            if number == 0:
                mean = np.asarray(replicas[1]["mean"].get_value())
                assert_close(mean, replicated(0.1 * first_loss_and_mean()[1]))
    names = {"filters", "scale", "bias", "head/kernel"}
    assert_trained_and_recorded(tmp_path, losses, replicas[:2], names)


class EquinoxModel(eqx.Module):
    filters: jax.Array
    scale: jax.Array
    head: eqx.nn.Linear
    activation: object

    def __call__(self, x, axis_name=None):
        zeros, ones = jnp.zeros_like(self.scale), jnp.ones_like(self.scale)
        x = kernels.conv2d(x, self.filters)
        x = kernels.batch_norm(x, self.scale, zeros, zeros, ones, train=True, axis_name=axis_name)
        x = self.activation(kernels.max_pool(x.out, 2))
        return jax.vmap(self.head)(x.reshape(len(x), -1))


def test_from_an_equinox_loop(tmp_path):
    head = eqx.nn.Linear(12, 2, use_bias=False, key=jax.random.key(0))
    head = eqx.tree_at(lambda layer: layer.weight, head, HEAD.T)
    model = EquinoxModel(FILTERS, np.ones(3, "f4"), head, jnp.tanh)

    def loss_of(model, x, y, axis_name=None):
        return cross_entropy(model(x, axis_name), y)

    report = gradcheck.check_function(lambda model: loss_of(model, IMAGES, LABELS), model)
    assert report, str(report)
    assert report.checked == FILTERS.size + 3 + HEAD.size

    @eqx.filter_pmap(axis_name="devices")
    def step(number, model, opt_state, x, y):
        params, rest = eqx.partition(model, eqx.is_array)
        ahead = eqx.combine(parallel.lookahead(params, opt_state), rest)
        loss, grads = eqx.filter_value_and_grad(loss_of)(ahead, x, y, "devices")
        updates, opt_state = TX.update(grads, opt_state, params)
        trees = {"params": model, "grads": grads, "updates": updates}
        sharing = parallel.sharing_figures(opt_state)
        recorder.record(number, loss, **trees, sharing=sharing, axis_name="devices")
        return (eqx.apply_updates(model, updates), opt_state), loss

    replicas, losses = replicated((model, TX.init(eqx.filter(model, eqx.is_array)))), []
    with stats.Recorder(tmp_path, CONFIG) as recorder:
        for number in range(STEPS):
            replicas, loss = step(np.full(DEVICES, number, "i4"), *replicas, *SHARDS)
            losses.append(np.asarray(loss).mean())
    params = eqx.filter(replicas[0], eqx.is_array)
    assert_trained_and_recorded(tmp_path, losses, params, {"filters", "scale", "head/weight"})
