"""The records that a run leaves. A field that was not measured is None, or an empty dict."""

import dataclasses
import math
from typing import Any

import numpy as np
from flax import struct

from jaxdl._util.types import JsonObject
from jaxdl.stats.config import KINDS
from jaxdl.stats.settings import Settings


@struct.dataclass(kw_only=True)
class Summary:
    """The figures of one array: arrays from `summarize`, and Python numbers in a report.

    Attributes:
      shape: of the whole array; of one device's part if it is split among devices.
      sampled: whether the figures describe a sample of its rows.
      count: how many finite values the figures describe. If it is 0, they are NaN.
      non_finite: how many values are NaN or infinite.
      zeros: a share of `count`.
      histogram: the counts in equal bins from `min` to `max`; see `edges`.
      dead_units: the share of the last axis's units that are 0 in every row.
      saturated: the share of values within 0.01 of an end of the range of tanh or sigmoid; 0 if
        any value lies outside [-1, 1].
    """

    shape: tuple[int, ...] = struct.field(pytree_node=False, default=())
    sampled: bool = struct.field(pytree_node=False, default=False)
    # `Any`, since whether these are arrays, numbers or None is known to the caller alone.
    count: Any = None
    non_finite: Any = None
    mean: Any = None
    std: Any = None
    mean_magnitude: Any = None
    zeros: Any = None
    min: Any = None
    max: Any = None
    histogram: Any = None
    dead_units: Any = None
    saturated: Any = None

    @property
    def edges(self) -> np.ndarray:
        """The edges of the histogram's bins, as `numpy.histogram` gives them."""
        if self.histogram is None:
            raise ValueError("This summary has no histogram; Measures(histogram=True) gives one.")
        low, high = float(self.min), float(self.max)
        margin = 0.5 if low == high else 0.0
        return np.linspace(low - margin, high + margin, len(self.histogram) + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Performance:
    """Totals since the run began, and rates since the report before.

    `collection_seconds` is the time that the host took to put this report together.
    """

    total_seconds: float
    total_batches: int
    total_examples: int | None = None
    batches_per_second: float | None = None
    examples_per_second: float | None = None
    collection_seconds: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Memory:
    """`devices` gives "bytes_in_use", "peak_bytes_in_use" and "bytes_limit" for each that tells."""

    process_bytes: int
    available_bytes: int
    devices: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GarbageCollection:
    """Python's collections since the report before, and the time that they took."""

    collections: int
    seconds: float


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """One step.

    Attributes:
      time: when it was measured, in seconds since 1970.
      parameters, gradients, updates, activations: by path. Parameters are those before the update.
      update_ratios: `mean|update| / mean|parameter|`, for the parameters that are not all 0.
      learning_rates: by group of parameters.
      learning_rate_groups: each parameter's group, where that is known.
      sharing: "bytes_sent", "mean_bytes_sent" per step since the report before, and the figures of
        threshold sharing.
      scalars: the caller's own.
    """

    step: int
    loss: float
    time: float = 0.0
    parameters: dict[str, Summary] = dataclasses.field(default_factory=dict)
    gradients: dict[str, Summary] = dataclasses.field(default_factory=dict)
    updates: dict[str, Summary] = dataclasses.field(default_factory=dict)
    activations: dict[str, Summary] = dataclasses.field(default_factory=dict)
    update_ratios: dict[str, float] = dataclasses.field(default_factory=dict)
    learning_rates: dict[str, float] = dataclasses.field(default_factory=dict)
    learning_rate_groups: dict[str, str] = dataclasses.field(default_factory=dict)
    sharing: dict[str, float] = dataclasses.field(default_factory=dict)
    scalars: dict[str, float] = dataclasses.field(default_factory=dict)
    performance: Performance | None = None
    memory: Memory | None = None
    garbage_collection: GarbageCollection | None = None

    @property
    def is_finite(self) -> bool:
        """Whether the loss and every value that was looked at are finite."""
        summaries = (summary for kind in KINDS for summary in getattr(self, kind).values())
        return math.isfinite(self.loss) and not any(summary.non_finite for summary in summaries)

    def __repr__(self) -> str:
        held = "".join(f", {len(getattr(self, kind))} {kind}" for kind in KINDS)
        return f"Report(step={self.step}, loss={self.loss:.6g}{held})"


def is_measured(report: Report) -> bool:
    """False for a step of which the host saw only the loss."""
    figures = (report.update_ratios, report.learning_rates, report.sharing, report.scalars)
    return any((*(getattr(report, kind) for kind in KINDS), *figures, report.memory))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunInfo:
    """A run's first record, as plain data.

    Attributes:
      started: in seconds since 1970.
      model: "name", "nodes" in the order that they run, and other facts. Each node has "path",
        "layer", "inputs" and "options".
      shapes: of the "parameters", the "updates" and the "activations", by path.
      settings: what tells this run from others, such as "batch_size", "seed", "strategy", the
        highest "learning_rate" that was measured, and those given as `settings=`. Of a resumed
        run, the latest with which a step that is kept was trained.
    """

    started: float = 0.0
    config: JsonObject = dataclasses.field(default_factory=dict)
    model: JsonObject = dataclasses.field(default_factory=dict)
    shapes: dict[str, dict[str, list[int]]] = dataclasses.field(default_factory=dict)
    software: JsonObject = dataclasses.field(default_factory=dict)
    hardware: JsonObject = dataclasses.field(default_factory=dict)
    settings: Settings = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredRun:
    """All that is stored of a run.

    Attributes:
      status: "finished", "failed", "interrupted", or "running", which a run that was killed keeps.
      reports: in step order.
      evaluations: figures such as "val_loss", each set with its "step".
      first_measured: the first step that was measured, whether or not it was a reporting step.
      first_non_finite: the first step at which a NaN or an infinity was seen, whether or not it
        was a reporting step. If only its loss was seen, it holds no summaries.
      last_measured: the last step, or the one at which the run broke, whether or not it was a
        reporting step. If only its loss and totals were seen, it holds no summaries.
    """

    info: RunInfo = dataclasses.field(repr=False)
    status: str
    reports: list[Report] = dataclasses.field(repr=False)
    evaluations: list[dict[str, float]] = dataclasses.field(repr=False)
    first_measured: Report | None = dataclasses.field(default=None, repr=False)
    first_non_finite: Report | None = None
    last_measured: Report | None = dataclasses.field(default=None, repr=False)
