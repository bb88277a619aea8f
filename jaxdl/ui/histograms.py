"""An array's histograms over time, as a heat map. Each has its own range; here they share bins."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxdl.stats.records import Summary
from jaxdl.ui.columns import View, short, thinned

_ROWS, _COLUMNS = 40, 80
_WILD = 20  # times the usual magnitude


def heat_map(summaries: Mapping[int, Summary]) -> View | None:
    """Under "wild" are the steps that go far beyond the bins, each with its largest magnitude."""
    binned = [step for step, s in summaries.items() if s.histogram is not None and s.count]
    if not binned:
        return None
    shown = {step: summaries[step] for step in sorted({binned[0], *thinned(binned, _COLUMNS)})}
    edges = np.linspace(*_shared_range(list(shown.values())), _ROWS + 1)
    reach, latest = _WILD / 2 * abs(edges).max(), shown[binned[-1]]
    return {
        "steps": list(shown),
        "edges": edges.tolist(),
        "shares": np.round(np.transpose([_shares(s, edges) for s in shown.values()]), 4).tolist(),
        "wild": [[step, short(_peak(s))] for step, s in shown.items() if _peak(s) > reach],
        "latest": {"low": latest.min, "high": latest.max, "counts": latest.histogram},
    }


def _peak(summary: Summary) -> float:
    return max(-summary.min, summary.max)


def _shared_range(summaries: Sequence[Summary]) -> tuple[float, float]:
    """A few wild steps must not squeeze all the others into one bin, even in a short run."""
    peaks = [peak for peak in map(_peak, summaries) if peak] or [0.0]
    usual = max(peaks[: len(peaks) // 2 or 1])  # explosions come late
    tame = [summary for summary in summaries if _peak(summary) <= _WILD * usual]
    low = np.quantile([summary.min for summary in tame], 0.1, method="lower")
    high = np.quantile([summary.max for summary in tame], 0.9, method="higher")
    if low == high:  # constant nearly throughout, as a dead layer's gradients are
        low, high = min(s.min for s in tame), max(s.max for s in tame)
    margin = (abs(high) or 1) / 2 if low == high else 0
    return low - margin, high + margin


def _shares(summary: Summary, edges: np.ndarray) -> np.ndarray:
    if summary.min == summary.max:
        return np.histogram([summary.min], edges)[0]
    below = np.interp(edges, summary.edges, np.cumsum((0, *summary.histogram)))
    return np.diff(below) / summary.count
