"""Traces a NaN or an infinity back to the layer where it began."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from jaxdl.stats.layout import LayerArrays, is_alphabetical
from jaxdl.stats.records import Report

_SLOW_DOWN = "Lower the learning rate, or clip gradients with optax.clip_by_global_norm."
_MEASURE_OUTPUTS = (
    "To name the layer where it began, repeat or resume the run with StatsListener(..., "
    "watch_every_step=True), or give Recorder.record the activations; and leave their "
    "non_finite measure on."
)
_SORTED = (
    " The activations came in alphabetical order. If the layers run in another, record them in an "
    "OrderedDict, since JAX sorts a dict."
)


def explain_non_finite(report: Report, layers: Sequence[LayerArrays]) -> tuple[str | None, str]:
    """The layer, if the report tells, and a message, for the first report that is not finite."""

    def spoilt(kind: str) -> list[str]:
        summaries = getattr(report, kind)
        return [
            layer.name
            for layer in layers
            if any(path in summaries and summaries[path].non_finite for path in layer.paths[kind])
        ]

    at = f"At step {report.step}"
    # A sparse table is measured after the update, which this step's own NaN may have spoilt.
    tables = {layer.name for layer in layers if layer.options.get("sparse") == "True"}
    has_outputs = any(summary.non_finite is not None for summary in report.activations.values())
    # Values flow forwards and gradients backwards, so the source is the first layer with bad
    # outputs, but the last with bad gradients, or with bad parameters after their update.
    if names := [name for name in spoilt("parameters") if name not in tables]:
        return names[-1], (
            f"{at} the parameters of {names[-1]!r} were already not finite, and no later layer's "
            f"were: it was loaded so, or an earlier step's gradient or update was. {_SLOW_DOWN}"
        )
    if names := spoilt("activations"):
        return names[0], (
            f"{at}, {names[0]!r} is the first layer whose output is not finite. Check what it "
            "reads for NaN, and what it computes for a log, a root or a division that can meet 0 "
            "or less. If the loss was rising, lower the learning rate."
            + _doubt(report, layers, names[0])
            + (_SORTED if len(names) > 1 and _order_is_unknown(report, layers) else "")
        )
    if has_outputs and not math.isfinite(report.loss):
        last = next(layer.name for layer in reversed(layers) if layer.paths["activations"])
        return last, (
            f"{at} the loss is {report.loss}, though every output up to {last!r} is finite. Check "
            "the labels and the loss function; if the loss was rising, lower the learning rate."
            + _doubt(report, layers, None)
        )
    if (names := spoilt("gradients")) and not math.isfinite(report.loss):
        return names[-1], (
            f"{at} the loss is {report.loss}, which spoils the gradients from {names[-1]!r} back. "
            f"The cause may be in any of these layers, or in the data. {_MEASURE_OUTPUTS}"
        )
    if names := spoilt("gradients"):
        return names[-1], (
            f"{at} the gradient is first not finite at {names[-1]!r}, on its way back from the "
            "loss. Look just after that layer for a root or a norm at 0, or a `where` that hides a "
            "NaN."
        )
    if names := spoilt("updates"):
        return names[0], (
            f"{at} the update of {names[0]!r} is not finite. Check the optimiser's learning rate "
            "and epsilon."
        )
    if (names := spoilt("parameters")) and math.isfinite(report.loss):
        return names[-1], (
            f"{at} the table of {names[-1]!r} is not finite after its update: it was loaded so, or "
            f"a gradient or an update was. {_SLOW_DOWN}"
        )
    return None, (
        f"{at} the loss is {report.loss}, and that step's outputs were not measured. "
        + _MEASURE_OUTPUTS
    )


def first_bad_loss(rows: Iterable[Mapping[str, float]]) -> tuple[int, str, float] | None:
    """Its step, name and value. Other figures, such as an AUC, may be NaN for good reasons."""
    found = (
        (int(row["step"]), name, value)
        for row in rows
        for name, value in row.items()
        if not math.isfinite(value) and re.search("loss(es)?(?![a-z])", name.lower())
    )
    return min(found, default=None)


def _order_is_unknown(report: Report, layers: Sequence[LayerArrays]) -> bool:
    return is_alphabetical(report.activations) and not any(layer.node for layer in layers)


def _doubt(report: Report, layers: Sequence[LayerArrays], name: str | None) -> str:
    """A sentence on layers before `name` whose samples could have missed a few bad values."""
    for layer in layers:
        if layer.name == name:
            break
        summaries = (report.activations.get(path) for path in layer.paths["activations"])
        if any(summary and summary.sampled for summary in summaries):
            return (
                f" Layers such as {layer.name!r} were sampled; unless every step was "
                "watched, a few bad values there could have been missed."
            )
    return ""
