"""What makes a run this run, so that a checkpoint of another is refused by name."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util import sparse_rows, trees
from jaxdl.data.batching import Batches
from jaxdl.layers import Flax
from jaxdl.network import config
from jaxdl.training.trainer import Trainer

_PROBE_STEPS = 3
_SAMPLED_ROWS = 256
# These decide only where an epoch's batches begin, so they may change between epochs.
_BATCHING = ("batch_size", "the number of processes")
_MODES = ("deterministic", "use_running_average")  # the run sets these itself


def of_trainer(trainer: Trainer, replica: Any) -> dict[str, Any]:
    """`replica` has the shapes of one device's."""
    classes = re.findall(r"namedtuple\[(\w+)\]", str(jax.tree.structure(replica.opt_state)))
    dense = sparse_rows.without(replica.params, trainer.placement.pure.updater.tables)
    return {
        "network": config.describe(trainer.net),
        "modules": {
            path: _module_options(s.layer)
            for path, s in trainer.net.plan.owners.items()
            if isinstance(s.layer, Flax)
        },
        "strategy": trainer.placement.pure.strategy.update_rule,
        "optimizer_states": classes,
        "optimizer_probe": _probe(trainer, dense),
    }


def _module_options(layer: Flax) -> str:
    plain = {
        name: value
        for name, value in sorted(vars(layer.module).items())
        if isinstance(value, int | float | str) and not name.startswith("_") and name not in _MODES
    }
    return f"{type(layer.module).__name__}({plain})"


def _probe(trainer: Trainer, params: Any) -> list[list[float]] | None:
    """The optimiser's first updates on fixed numbers, which show its rule.

    Its state alone cannot tell Adam from NAdam, or one momentum from another.
    """
    leaves, structure = jax.tree.flatten(params)
    rng = np.random.default_rng(0)

    def tiny(steps: tuple[int, ...]) -> Any:
        shapes = (steps + tuple(min(n, 2) for n in leaf.shape) for leaf in leaves)
        return jax.tree.unflatten(
            structure, [(rng.random(s) * 2 - 1).astype(np.float32) for s in shapes]
        )

    start, grads, optimizer = tiny(()), tiny((_PROBE_STEPS,)), trainer.placement.pure.updater.dense

    def step(state: Any, grads: Any) -> Any:
        updates, state = optimizer.update(grads, state, start, value=jnp.float32(1))
        return state, jnp.concatenate([u.ravel()[:4] for u in jax.tree.leaves(updates)])

    try:
        found = jax.jit(lambda: jax.lax.scan(step, optimizer.init(start), grads)[1])()
    except (ValueError, TypeError, NameError, KeyError):  # it needs the real shapes, or devices
        return None
    return np.nan_to_num(np.asarray(found, np.float64)).tolist()


def _same_rule(stored: Any, current: Any) -> bool:
    """Whether the updates point the same way. Their length, the learning rate, may change."""
    if stored is None or current is None or np.shape(stored) != np.shape(current):
        return True
    pairs = [
        (a, b)
        for a, b in zip(np.array(stored), np.array(current), strict=True)
        if a.any() and b.any()
    ]
    return all(
        np.linalg.norm(a / np.linalg.norm(a) - b / np.linalg.norm(b)) < 1e-3 for a, b in pairs
    )


def of_data(batches: Batches, seed: int, shuffle: bool, processes: int) -> dict[str, Any]:
    settings: dict[str, Any] = {"seed": int(seed), "shuffle": bool(shuffle)}
    settings["batch_size"] = batches.batch_size
    known = batches.dataset
    if known is not None:
        settings["the number of rows"] = len(known)
    else:
        settings["the number of processes"] = processes
        if processes == 1 and batches.per_epoch:  # a list; each process would have its own
            settings["the number of batches"], known = batches.per_epoch, batches.first()
    if known is not None:
        sample = known[:: -(-len(known) // _SAMPLED_ROWS)]
        checksum = sum(map(trees.checksum, jax.tree.leaves(sample))) % 2**32
        settings["the checksum of the data"] = f"{checksum:08x}"
    return settings


def data_differences(
    stored: Mapping[str, Any], current: Mapping[str, Any], *, within_epoch: bool
) -> list[str]:
    return [
        f"{name} was {stored.get(name)} and is now {value}"
        for name, value in current.items()
        if stored.get(name) != value and (within_epoch or name not in _BATCHING)
    ]


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    found = [
        f"the network's {d}" for d in config.differences(stored["network"], current["network"])
    ]
    found += config.differences(stored.get("modules", {}), current["modules"], "the Flax module")
    if stored["strategy"] != current["strategy"]:
        found.append(f"the strategy was {stored['strategy']} and is now {current['strategy']}")
    was, now = stored["optimizer_states"], current["optimizer_states"]
    # A schedule in place of a constant rate changes the state too, and is refused with it.
    if not found and was != now:
        found.append(f"the optimiser's state was ({', '.join(was)}) and is now ({', '.join(now)})")
    if not found and not _same_rule(stored["optimizer_probe"], current["optimizer_probe"]):
        found.append("the optimiser follows another rule, or has another momentum or weight decay")
    return found
