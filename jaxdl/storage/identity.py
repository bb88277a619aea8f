"""What makes a run this run, so that a checkpoint of another is refused by name."""

from collections.abc import Iterable, Mapping

import jax

from jaxdl._util import formats, paths
from jaxdl._util.types import Json, JsonObject
from jaxdl.data import sparse
from jaxdl.data.batching import Batches
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers import Equinox
from jaxdl.layers.wrapping import Wrapper
from jaxdl.network import config
from jaxdl.parallel.strategy import Replica
from jaxdl.storage import optimizer_identity
from jaxdl.training.trainer import Trainer

DataIdentity = dict[str, Json]  # by the words that an error uses for each setting

_MODES = ("deterministic", "use_running_average")  # the run sets these itself
_SAMPLED_ROWS = 256
_BYTES_AT_ONCE = 1 << 24

_SAMPLE, _ALL_ROWS = "the checksum of the data", "the checksum of the data's every row"
_ENCODING = "the Vectorizer's encoding"
# These decide only where an epoch's batches begin, so they may change between epochs.
_BATCHING = ("batch_size", "the number of processes")


def of_trainer(trainer: Trainer, replica: Replica, version: int) -> JsonObject:
    """As that version of the checkpoint's format has it. `replica` has one device's shapes."""
    pure = trainer.placement.pure
    outer = getattr(pure.strategy, "outer_optimizer", None)
    return {
        "network": config.describe(trainer.net),
        "modules": {
            path: _module_options(s.layer)
            for path, s in trainer.net.plan.owners.items()
            if isinstance(s.layer, Wrapper)
        },
        "strategy": pure.strategy.update_rule,
        "truncate": pure.truncation and pure.truncation.size,
        "ema": pure.ema is not None,
        **optimizer_identity.describe(pure.updater, replica, version, outer),
    }


def _module_options(layer: Wrapper) -> str:
    options = vars(layer.module)
    if isinstance(layer, Equinox):  # a pytree, so its parts' options can be read too
        options = paths.flatten(layer.module) | options
        options = {path: v for path, v in options.items() if path.split("/")[-1] != "inference"}
    plain = {
        name: value
        for name, value in sorted(options.items())
        if isinstance(value, int | float | str) and not name.startswith("_") and name not in _MODES
    }
    return f"{type(layer.module).__name__}({plain})"


def differences(stored: JsonObject, current: JsonObject) -> list[str]:
    found = [
        f"the network's {d}" for d in config.differences(stored["network"], current["network"])
    ]
    found += config.differences(stored.get("modules", {}), current["modules"], "the module")
    if stored["strategy"] != current["strategy"]:
        found.append(f"the strategy was {stored['strategy']} and is now {current['strategy']}")
    if stored.get("truncate") != current["truncate"]:
        found.append(f"truncate was {stored.get('truncate')} and is now {current['truncate']}")
    if stored.get("ema") and not current["ema"]:
        found.append("it has a moving average, which would be lost without ema=")
    return found or optimizer_identity.differences(stored, current)


def of_data(
    data: object, batches: Batches, seed: int, shuffle: bool, processes: int
) -> DataIdentity:
    """`batches` were made of `data`."""
    settings: DataIdentity = {"seed": int(seed), "shuffle": bool(shuffle)}
    settings["batch_size"] = batches.batch_size
    known = batches.dataset
    if known is not None:
        settings["the number of rows"] = len(known)
        settings[_ALL_ROWS] = _checksum([known])
    else:
        settings["the number of processes"] = processes
        if processes == 1 and isinstance(data, list | tuple) and data:  # each process has its own
            settings["the number of batches"], known = len(data), batches.first()
            settings[_ALL_ROWS] = _checksum(map(batches.naming, data))
    if known is not None:  # all that version 1 of the checkpoint's format has
        sample = known[:: -(-len(known) // _SAMPLED_ROWS)]
        settings[_SAMPLE] = f"{sum(map(sparse.checksum, jax.tree.leaves(sample))) % 2**32:08x}"
    if hasattr(data, "encoding_checksum"):
        settings[_ENCODING] = data.encoding_checksum
    return settings


def _checksum(parts: Iterable[MultiDataSet]) -> str:
    """A few rows at a time, since an array that is not contiguous has to be copied."""
    sums = []
    for array in (sparse.on_host(leaf) for part in parts for leaf in jax.tree.leaves(part)):
        if sparse.is_sparse(array):
            sums.append(sparse.checksum(array))
            continue
        rows = max(_BYTES_AT_ONCE // max(array[:1].nbytes, 1), 1)
        sums += [sparse.checksum(array[n : n + rows]) for n in range(0, len(array), rows)]
    return formats.checksum(sums)


def data_differences(
    stored: Mapping[str, object], current: Mapping[str, object], *, within_epoch: bool
) -> list[str]:
    skipped = [name for name in (_ALL_ROWS, _ENCODING) if name not in stored]
    skipped += [] if within_epoch else _BATCHING
    skipped += [_SAMPLE] if _ALL_ROWS in stored else []
    return [
        f"{name} was {stored.get(name)} and is now {value}"
        + " (resume with the Vectorizer that the run began with)" * (name == _ENCODING)
        for name, value in current.items()
        if stored.get(name) != value and name not in skipped
    ]
