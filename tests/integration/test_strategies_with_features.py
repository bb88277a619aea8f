"""Each strategy with masks, frozen layers, sparse embeddings, bfloat16, statistics and resume.

One network has all of these at once. The oracle is that network and the strategies written out by
hand, on data with nothing wrong in its masked places.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel, stats
from jaxdl._util import paths
from tests.helpers import assert_close, assert_identical, normal

RATE, DECAY, THRESHOLD, FREQUENCY, DEVICES, STEPS = 0.2, 0.1, 0.02, 2, 4, 5
OPTIMIZER = optax.chain(optax.add_decayed_weights(DECAY), optax.sgd(RATE, momentum=0.5))
STRATEGIES = {
    "none": None,
    "all-reduce": parallel.AllReduce(),
    "averaging": parallel.ParameterAveraging(FREQUENCY),
    "sharing": parallel.ThresholdSharing(threshold=THRESHOLD),
    "rounds": parallel.ThresholdSharing(threshold=THRESHOLD, every=FREQUENCY),
}
TABLE, TABLE_ROWS = "table/embedding", 30


def network(**options):
    nodes = {
        "table": (L.Embedding(TABLE_ROWS, 2, sparse=True), "ids"),
        "fixed": (L.Dense(2), "x"),
        "norm": (L.BatchNorm(), "fixed"),
        "both": (L.Merge(), "table", "norm"),
        "hidden": (L.Dense(3, activation="tanh"), "both"),
        "out": (L.Output(1, loss="mse"), "hidden"),
    }
    return jaxdl.Graph(["ids", "x"], nodes, ["out"], **options).freeze("fixed", "norm")


# 13 sequences in batches of 8: the second batch gives the devices 2, 2, 1 and 0 of them.
IDS = np.random.default_rng(0).integers(1, 20, (13, 3))
X, Y = normal(13, 3, 2), normal(13, 3)
REAL = np.arange(3) <= np.arange(13)[:, None] % 3
DATA = jaxdl.MultiDataSet(
    [np.where(REAL, IDS, -7), np.where(REAL[..., None], X, np.nan)],
    np.where(REAL, Y, np.nan),
    feature_masks=[REAL, REAL],
)
BATCHES = list(DATA.batches(8))
PARAMS = {
    "table": {"embedding": normal(TABLE_ROWS, 2)},
    "fixed": {"kernel": normal(2, 2), "bias": normal(2)},
    "norm": {"scale": normal(2, seed=1), "bias": normal(2, seed=2)},
    "hidden": {"kernel": normal(4, 3) / 2, "bias": normal(3)},
    "out": {"kernel": normal(3, 1) / 2, "bias": normal(1)},
}
STATE = {"norm": {"mean": np.float32([0.3, -0.7]), "var": np.float32([1.7, 0.6])}}
START = paths.flatten({name: PARAMS[name] for name in ("table", "hidden", "out")})


@jax.jit
@jax.value_and_grad
@jax.numpy_rank_promotion("allow")
def weighted_error(p, weights):
    fixed, norm, known = PARAMS["fixed"], PARAMS["norm"], STATE["norm"]
    x = (X @ fixed["kernel"] + fixed["bias"] - known["mean"]) / np.sqrt(known["var"] + 1e-5)
    both = jnp.concatenate([p[TABLE][IDS], x * norm["scale"] + norm["bias"]], -1)
    out = jnp.tanh(both @ p["hidden/kernel"] + p["hidden/bias"]) @ p["out/kernel"] + p["out/bias"]
    return (weights * (out[..., 0] - Y) ** 2).sum()


def entries(step, device=None):
    """True for what a step, counted from 0, trains on; or for one device's part of it."""
    row = np.arange(13)[:, None] - step % 2 * 8
    return REAL & (row // 8 == 0 if device is None else row // 2 == device)


def gradients(params, where, count=None):
    return jax.device_get(weighted_error(params, where / np.float32(count or max(where.sum(), 1))))


def descend(params, grads, velocity, where):
    """The updates and the new velocity. In the table only the rows in `where` move."""
    moving = dict.fromkeys(params, True) | {TABLE: np.isin(range(TABLE_ROWS), IDS[where])[:, None]}
    velocity = {
        p: np.where(moving[p], 0.5 * v + grads[p] + DECAY * params[p], v)
        for p, v in velocity.items()
    }
    return {p: -RATE * v * moving[p] for p, v in velocity.items()}, velocity


def mean(trees):
    return jax.tree.map(lambda *leaves: np.mean(leaves, 0), *trees)


def add(first, second, scale=1.0):
    return {p: first[p] + scale * second[p] for p in first}


ZEROS = jax.tree.map(np.zeros_like, START)


def plain_descent():
    params, velocity = START, ZEROS
    for step in range(STEPS):
        loss, grads = gradients(params, entries(step))
        updates, velocity = descend(params, grads, velocity, entries(step))
        params = add(params, updates)
        yield loss, updates, params


def local_descent():
    workers = [(START, ZEROS)] * DEVICES
    for step in range(STEPS):
        losses, rows, updates = [], [], []
        for device, (params, velocity) in enumerate(workers):
            own = entries(step, device)
            loss, grads = gradients(params, own)
            update, velocity = descend(params, grads, velocity, own)
            workers[device] = add(params, update), velocity
            losses, rows, updates = [*losses, loss], [*rows, own.any(1).sum()], [*updates, update]
        if (step + 1) % FREQUENCY == 0:
            workers = [mean(workers)] * DEVICES
        yield np.average(losses, weights=rows), updates[0], mean(workers)[0]


def message(rest):
    """The table's rows go whole."""
    signs = {p: THRESHOLD * np.sign(r) * (abs(r) >= THRESHOLD) for p, r in rest.items()}
    return signs | {TABLE: rest[TABLE]}


def shared_descent():
    params, velocities, residuals = START, [ZEROS] * DEVICES, [ZEROS] * DEVICES
    for step in range(STEPS):
        found = [
            gradients(add(params, rest, 1 / DEVICES), entries(step, device), entries(step).sum())
            for device, rest in enumerate(residuals)
        ]
        rows, messages = sum(grads[TABLE] for _, grads in found), []
        for device, (_, grads) in enumerate(found):
            own = add(ZEROS, grads, DEVICES) | {TABLE: rows}
            update, velocities[device] = descend(params, own, velocities[device], entries(step))
            rest = add(residuals[device], update)
            messages.append(message(rest))
            residuals[device] = add(rest, messages[-1], -1)
        params = add(params, mean(messages))
        yield sum(loss for loss, _ in found), mean(messages), params


def shared_rounds():
    params, (velocities, residuals, moved) = START, ([ZEROS] * DEVICES for _ in range(3))
    for step in range(STEPS):
        losses, rows, updates = [], [], []
        for device in range(DEVICES):
            own, at = entries(step, device), add(params, residuals[device], 1 / DEVICES)
            at = add(at, moved[device])
            loss, grads = gradients(at, own)
            update, velocities[device] = descend(at, grads, velocities[device], own)
            moved[device] = add(moved[device], update)
            losses, rows, updates = [*losses, loss], [*rows, own.any(1).sum()], [*updates, update]
        if (step + 1) % FREQUENCY == 0 or step + 1 == STEPS:
            rests = list(map(add, residuals, moved))
            params, moved = add(params, mean(list(map(message, rests)))), [ZEROS] * DEVICES
            residuals = [add(rest, message(rest), -1) for rest in rests]
        yield np.average(losses, weights=rows), updates[0], params


@dataclasses.dataclass
class Case:
    """A strategy, with the oracle's run and one compiled trainer for all of its tests."""

    name: str

    def __post_init__(self):
        self.strategy = STRATEGIES[self.name]
        oracle = {"averaging": local_descent, "sharing": shared_descent, "rounds": shared_rounds}
        steps = oracle.get(self.name, plain_descent)()
        losses, self.updates, (*_, self.params) = zip(*steps, strict=True)
        self.losses = np.array(losses)
        self.trainer = jaxdl.Trainer(network(), OPTIMIZER, strategy=self.strategy)

    def start(self, trainer=None):
        trainer = trainer or self.trainer
        return trainer.init(jax.random.key(0), BATCHES[0], params=PARAMS, state=STATE)

    def advance(self, ts, steps, trainer=None):
        infos = []
        for step in steps:
            ts, info = (trainer or self.trainer).step(ts, BATCHES[step % 2])
            infos.append(info)
        return ts, infos

    @functools.cached_property
    def unbroken(self):
        ts, infos = self.advance(self.start(), range(STEPS))
        return *self.trainer.variables(ts), infos


@pytest.fixture(scope="module", params=STRATEGIES)
def case(request):
    return Case(request.param)


def trained(params):
    return {path: leaf for path, leaf in paths.flatten(params).items() if path in START}


def assert_frozen(params, state):
    assert_identical(
        (params["fixed"], params["norm"], state), (PARAMS["fixed"], PARAMS["norm"], STATE)
    )


def test_masks(case):
    params, _, infos = case.unbroken
    assert_close(np.array([info.loss for info in infos]), case.losses)
    assert_close(trained(params), case.params)
    assert [info.examples for info in infos] == [8, 5, 8, 5, 8]


def test_frozen_layers(case):
    assert_frozen(*case.unbroken[:2])


def test_sparse_embeddings(case):
    table = np.asarray(case.unbroken[0]["table"]["embedding"])
    assert set(np.flatnonzero((table != START[TABLE]).any(1))) == set(IDS[REAL]) < set(IDS.ravel())
    assert_close(table, case.params[TABLE])


def test_resume(case, tmp_path):
    # After 3 steps a round of averaging is open, and updates are waiting to be shared.
    jaxdl.Checkpoints(tmp_path).save(case.trainer, case.advance(case.start(), range(3))[0])
    ts, _ = jaxdl.Checkpoints(tmp_path).restore(case.trainer, case.start())
    ts, infos = case.advance(ts, range(3, STEPS))
    assert_identical(
        (*case.trainer.variables(ts), infos), (*case.unbroken[:2], case.unbroken[2][3:])
    )


def test_bfloat16(case):
    trainer = jaxdl.Trainer(network(compute_dtype="bfloat16"), OPTIMIZER, strategy=case.strategy)
    ts, infos = case.advance(case.start(trainer), range(STEPS), trainer)
    params, state = trainer.variables(ts)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((params, state))} == {"float32"}
    assert_frozen(params, state)
    unseen = ~np.isin(range(TABLE_ROWS), IDS[REAL])
    assert_identical(np.asarray(params["table"]["embedding"])[unseen], START[TABLE][unseen])
    assert 1e-5 < abs(np.array([info.loss for info in infos]) / case.losses - 1).max() < 0.03
    for path, leaf in trained(params).items():
        moved = np.linalg.norm(case.params[path] - START[path])
        assert np.linalg.norm(leaf - case.params[path]) < 0.15 * moved, path


def test_statistics(case):
    run, size = stats.MemoryStorage(), stats.Measures.only(mean_magnitude=True, non_finite=True)
    config = stats.StatsConfig(
        reporting_frequency=1, parameters=size, gradients=size, updates=size, activations=size
    )
    result = jaxdl.fit(
        network(),
        OPTIMIZER,
        DATA,
        steps=STEPS,
        batch_size=8,
        shuffle=False,
        params=PARAMS,
        state=STATE,
        strategy=case.strategy,
        listeners=[stats.StatsListener(run, config)],
        progress=False,
    )
    assert_close(trained(result.params), case.params)
    assert_frozen(result.params, result.state)

    reports = stats.read(run)
    assert_close(np.array([report.loss for report in reports]), case.losses)
    for step, (report, updates) in enumerate(zip(reports, case.updates, strict=True)):
        assert report.is_finite
        assert report.activations["hidden"].count == 3 * entries(step).sum()
        assert set(report.updates) == set(report.gradients) == set(START)
        moved = {**updates, TABLE: updates[TABLE][updates[TABLE].any(1)]}
        found = {path: summary.mean_magnitude for path, summary in report.updates.items()}
        assert_close(found, {path: abs(update).mean() for path, update in moved.items()})
    # A table is described with its update, once; all else without it.
    first = START | {TABLE: START[TABLE] + case.updates[0][TABLE]}
    for path, leaf in (paths.flatten(PARAMS) | first).items():
        assert_close(reports[0].parameters[path].mean_magnitude, abs(leaf).mean())
