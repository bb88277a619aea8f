"""The rules of thumb behind `diagnose`. Each gives layers, with what was seen and a remedy."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jaxdl.stats.layout import LayerArrays
from jaxdl.stats.records import Report, Summary

_RECENT = 5
_DEAD_SHARE = 0.75
_ROWS_TO_CALL_DEAD = 8
_SATURATED_SHARE = 0.5
_VANISHING_RATIO = 1e-4
_VANISHING_SIZE = 1e-12
_EXPLODING_SIZE = 1e2
_EXPLODING_GROWTH = 1e3
_HIGH_RATIO, _LOW_RATIO = 5e-2, 1e-5
_RESIDUAL_GROWTH = 1.25

_RECTIFIERS = {"relu", "relu6"}
_SIGMOIDS = {"sigmoid", "hard_sigmoid"}
_BOUNDED = {*_SIGMOIDS, "tanh", "hard_tanh", "soft_sign", "LSTM", "GRU"}


Found = Iterator[tuple[str | None, str]]


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The first step that was measured, and the finite reports, of which there is at least one."""

    first: Report
    reports: Sequence[Report]
    layers: Sequence[LayerArrays]
    accumulates: bool = False  # whether the optimiser gathers several steps into one update

    @property
    def updating(self) -> Sequence[Report]:
        """The reports, less those of steps in which the optimiser only gathered gradients."""
        moving = [report for report in self.reports if any(report.update_ratios.values())]
        ends = (self.first, self.reports[-1])
        before, after = ({p: s.mean for p, s in end.parameters.items()} for end in ends)
        moved_unseen = bool(before and after) and before != after
        return moving if moving or moved_unseen or self.accumulates else self.reports


def _series(
    reports: Sequence[Report], kind: str, path: str, figure: Callable[[Summary], float | None]
) -> list[float]:
    summaries = (getattr(report, kind).get(path) for report in reports)
    values = (figure(summary) for summary in summaries if summary is not None)
    return [value for value in values if value is not None and math.isfinite(value)]


def _lately(
    reports: Sequence[Report],
    kind: str,
    paths: Iterable[str],
    figure: Callable[[Summary], float | None],
) -> float:
    """The largest, among the arrays, of the recent reports' median; NaN if it was not measured."""
    series = (_series(reports[-_RECENT:], kind, path, figure) for path in paths)
    return max((float(np.median(values)) for values in series if values), default=math.nan)


def _uses(layer: LayerArrays, functions: set[str]) -> bool:
    """Whether the layer applies one of these; it may, if there is no graph to tell."""
    if layer.node is None:
        return True
    names = layer.node["layer"], *layer.options.values()
    return any(str(name).partition("(")[0] in functions for name in names)


def dead(evidence: Evidence) -> Found:
    reports, layers = evidence.reports, evidence.layers

    def share(summary: Summary) -> float | None:
        has_rows = (
            len(summary.shape) > 1 and summary.count >= _ROWS_TO_CALL_DEAD * summary.shape[-1]
        )
        return summary.dead_units if has_rows else None

    for layer in layers:
        dead = _lately(reports, "activations", layer.paths["activations"], share)
        if dead >= _DEAD_SHARE and _uses(layer, _RECTIFIERS):
            yield (
                layer.name,
                f"{dead:.0%} of the units of {layer.name!r} are 0 for every example, so they get "
                "no gradient. Lower the learning rate, check the initial biases and the scale of "
                "the inputs, or use leaky_relu or gelu.",
            )


def saturated(evidence: Evidence) -> Found:
    reports, layers = evidence.reports, evidence.layers

    def share(summary: Summary) -> float | None:
        units = summary.shape[-1] if summary.shape else 1
        is_softmax = units > 1 and math.isclose((summary.mean or 0) * units, 1, rel_tol=1e-4)
        return None if is_softmax else summary.saturated

    def share_with_zeros(summary: Summary) -> float | None:
        """Far out, a sigmoid gives an exact 0, which `saturated` takes for a ReLU's."""
        return None if summary.saturated is None else summary.saturated + (summary.zeros or 0)

    for layer in layers:
        is_sigmoid = layer.node is not None and _uses(layer, _SIGMOIDS)
        figure = share_with_zeros if is_sigmoid else share
        flat = _lately(reports, "activations", layer.paths["activations"], figure)
        if flat >= _SATURATED_SHARE and _uses(layer, _BOUNDED):
            yield (
                layer.name,
                f"{flat:.0%} of the outputs of {layer.name!r} lie where its activation is flat, so "
                "little gradient passes. Standardise the inputs, start from smaller weights, or "
                "normalise before the activation.",
            )


def _typical(summary: Summary) -> float | None:
    """The mean magnitude of the values that are not 0, since a step leaves most rows of a table."""
    if summary.mean_magnitude is None:
        return None
    return summary.mean_magnitude / (1 - (summary.zeros or 0) or 1)


def _gradient_sizes(reports: Sequence[Report], layers: Sequence[LayerArrays]) -> dict[str, float]:
    sizes = {layer.name: _lately(reports, "gradients", layer.weights, _typical) for layer in layers}
    return {name: size for name, size in sizes.items() if not math.isnan(size)}


def vanishing(evidence: Evidence) -> Found:
    reports, layers = evidence.reports, evidence.layers
    sizes = _gradient_sizes(reports, layers)
    largest = max(sizes, key=sizes.__getitem__, default="")
    floor = max(_VANISHING_RATIO * min(sizes.get(largest, 0), 1), _VANISHING_SIZE)
    starved = [name for name, size in sizes.items() if size < floor]
    # Gradients that have shrunk everywhere along with the loss are those of a solved problem.
    is_solved = len(starved) == len(sizes) and abs(reports[-1].loss) < 1e-3
    if starved and not is_solved:
        worst = min(starved, key=sizes.__getitem__)
        beside = "" if largest in starved else f", against {sizes[largest]:.1e} in {largest!r}"
        yield (
            worst,
            f"The gradients of {worst!r} average {sizes[worst]:.1e}{beside}{_others(starved)}. "
            "Use ReLU with He initialisation, normalisation layers or skip connections, and check "
            "that the layer reaches the loss.",
        )


def exploding(evidence: Evidence) -> Found:
    reports, layers = evidence.reports, evidence.layers
    first = max(_gradient_sizes([evidence.first], layers).values(), default=0)
    limit = min(_EXPLODING_SIZE, max(_EXPLODING_GROWTH * first, 1))
    sizes, latest = _gradient_sizes(reports, layers), _gradient_sizes(reports[-1:], layers)
    # The last report alone is enough if it is far out, since an explosion takes only a few steps.
    sizes |= {name: size for name, size in latest.items() if size > 10 * limit}
    if large := [name for name, size in sizes.items() if size > limit]:
        worst = max(large, key=sizes.__getitem__)
        growth = f", up from at most {first:.1e} at first" if sizes[worst] > 10 * first else ""
        yield (
            worst,
            f"The gradients of {worst!r} average {sizes[worst]:.1e}{growth}{_others(large)}. Lower "
            "the learning rate, clip with optax.clip_by_global_norm, start from smaller weights, "
            "and standardise the inputs and targets.",
        )


def _others(names: Sequence[str]) -> str:
    count = len(names) - 1
    return f"; {count} other layer{' is' if count == 1 else 's are'} affected" if count else ""


def too_fast(evidence: Evidence) -> Found:
    reports, layers = evidence.updating or evidence.reports, evidence.layers

    def usual(path: str) -> float:
        return float(np.median([report.update_ratios.get(path, 0) for report in reports]))

    for layer in layers:
        if (ratio := max(map(usual, layer.weights), default=0)) > _HIGH_RATIO:
            yield (
                layer.name,
                f"A step changes the weights of {layer.name!r} by {ratio:.1e} of their size, where "
                "about 1e-3 is usual. Lower the learning rate.",
            )
            continue
        # Adam with far too high a rate swells the weights until the ratio looks normal.
        ratio = max((evidence.first.update_ratios.get(p, 0) for p in layer.weights), default=0)
        if ratio > 1 and (layer.node or {}).get("layer") != "Embedding":
            yield (
                layer.name,
                f"Step {evidence.first.step} changed the weights of {layer.name!r} by {ratio:.2g} "
                "times their size, where about 1e-3 is usual. Lower the learning rate, or warm up.",
            )


def too_slow(evidence: Evidence) -> Found:
    reports, layers = evidence.updating, evidence.layers
    if "threshold" in evidence.reports[-1].sharing:
        return  # a layer's update may be waiting in the residual

    def of_those_moved(report: Report, path: str) -> float:
        unmoved = getattr(report.updates.get(path), "zeros", None) or 0
        return report.update_ratios[path] / (1 - unmoved or 1)

    for layer in layers:
        # The run's highest ratio decides, so that a decayed rate or a converged run passes.
        ratios = [
            of_those_moved(r, path)
            for r in reports
            for path in layer.weights
            if path in r.update_ratios
        ]
        if ratios and max(ratios) < _LOW_RATIO:
            yield (
                layer.name,
                f"No report shows the weights of {layer.name!r} changing by more than "
                f"{max(ratios):.1e} of their size, where about 1e-3 is usual. Raise the learning "
                "rate.",
            )


def is_between_exchanges(report: Report) -> bool:
    return report.sharing.get("bytes_sent") == 0


def growing_residual(evidence: Evidence) -> Found:
    """Any residual grows up to the threshold. This finds one that passes it, or is never sent."""
    reports, layers = evidence.reports, evidence.layers
    # Between exchanges the residual is meant to grow.
    exchanges = [r for r in reports if "residual_norm" in r.sharing and not is_between_exchanges(r)]
    later = [report for report in exchanges if 2 * report.step >= reports[-1].step]
    norms = np.array([report.sharing["residual_norm"] for report in later])
    if len(later) < 3 or not norms[-1] > _RESIDUAL_GROWTH * norms[0]:
        return
    if (np.diff(norms) > 0).mean() < 0.8:
        return
    last = later[-1]
    size = sum(math.prod(s.shape) for s in (last.updates or last.parameters).values())
    if all(report.sharing.get("density") == 0 for report in later):
        cause = "Nothing reaches the threshold, so nothing is sent. Lower the threshold"
    elif size and norms[-1] / math.sqrt(size) > 2 * last.sharing.get("threshold", math.inf):
        cause = "Updates come faster than they are sent. Send more, or lower the learning rate"
    elif last.step >= 2000 and norms[-1] > 1.5 * norms[0]:
        cause = "It should have levelled off by now. Send more, or lower the learning rate"
    else:
        return

    # What was sent shows where the residual is; if nothing was, the gradients do.
    kind = "updates" if any(s.mean_magnitude for s in last.updates.values()) else "gradients"

    def inflow(layer: LayerArrays) -> float:
        own = (s for path, s in getattr(last, kind).items() if path in layer.paths[kind])
        return sum((s.mean_magnitude or 0) * math.prod(s.shape) for s in own)

    source = max(filter(inflow, layers), key=inflow, default=None)
    fed = f", fed most by {source.name!r}" if source else ""
    yield (
        source.name if source else None,
        f"The residual has grown from {norms[0]:.3g} at step {later[0].step} to {norms[-1]:.3g}"
        f"{fed}. {cause}, or let the threshold adapt.",
    )
