"""What makes a run this run, so that a checkpoint of another is refused by name."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl import sparse_rows, trees
from jaxdl.data.batching import Batches
from jaxdl.network import config
from jaxdl.training.trainer import Trainer

_PROBE_STEPS = 3
_SAMPLED_ROWS = 256


def of_trainer(trainer: Trainer, replica: Any) -> dict[str, Any]:
    """`replica` has the shapes of one device's."""
    classes = re.findall(r"namedtuple\[(\w+)\]", str(jax.tree.structure(replica.opt_state)))
    dense = sparse_rows.without(replica.params, trainer._recipe.updater.tables)
    return {
        "network": config.describe(trainer.net),
        "strategy": type(trainer._recipe.strategy).__name__,
        "optimizer_states": classes,
        "optimizer_probe": _probe(trainer, dense),
    }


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

    start, grads, optimizer = tiny(()), tiny((_PROBE_STEPS,)), trainer._recipe.updater.dense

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
    if batches.dataset is None:
        return settings | {"batch_size": batches.batch_size, "the number of processes": processes}
    sample = batches.dataset[:: -(-len(batches.dataset) // _SAMPLED_ROWS)]
    checksum = sum(map(trees.checksum, jax.tree.leaves(sample))) % 2**32
    return settings | {
        "batch_size": batches.batch_size,
        "the number of rows": len(batches.dataset),
        "the checksum of the data": f"{checksum:08x}",
    }


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    found = [
        f"the network's {d}" for d in config.differences(stored["network"], current["network"])
    ]
    if stored["strategy"] != current["strategy"]:
        found.append(f"the strategy was {stored['strategy']} and is now {current['strategy']}")
    was, now = stored["optimizer_states"], current["optimizer_states"]
    # A schedule in place of a constant rate changes the state too, and is refused with it.
    if not found and was != now:
        found.append(f"the optimiser's state was ({', '.join(was)}) and is now ({', '.join(now)})")
    if not found and not _same_rule(stored["optimizer_probe"], current["optimizer_probe"]):
        found.append("the optimiser follows another rule, or has another momentum or weight decay")
    return found
