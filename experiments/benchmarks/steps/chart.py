"""Draws the suite's speedups, a panel for each file that its `--json` wrote.

python -m experiments.benchmarks.steps.chart jax-0.10.json jax-0.12.json --out steps.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.benchmarks.steps.suite import TITLES

COLORS = {"flax": "#0072b2", "keras": "#d55e00", "torch": "#009e73", "compiled": "#cc79a7"}


def draw_panel(axes: Axes, run: dict[str, Any]) -> None:
    """Bars grow from 1 on a log scale, so that a loss looks as large as the same gain."""
    models = run["models"]
    for n, (peer, color) in enumerate(COLORS.items()):
        for row, model in enumerate(models.values()):
            if (ratio := model["speedups"].get(peer)) is None:
                continue
            y = row + 0.22 * (n - 1.5)
            rounds = np.divide(model["rivals"][peer]["rounds"], model["rivals"]["jaxdl"]["rounds"])
            quartiles = np.percentile(rounds, [25, 75])
            axes.barh(y, ratio - 1, 0.2, left=1, color=color, label=TITLES[peer])
            axes.plot(quartiles, [y, y], color="black", linewidth=0.8)
            text = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
            axes.text(max(quartiles[1], 1) * 1.06, y, text, va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.12)
    axes.set_yticks(range(len(models)), [f"({key}) {m['name']}" for key, m in models.items()])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{run['machine'].replace(', ', chr(10), 1)}, {run['dtype']}", fontsize=9)


def draw(runs: list[dict[str, Any]]) -> Figure:
    height = 1.6 + 0.6 * max(len(run["models"]) for run in runs)
    figure = Figure((5.5 * len(runs), height), layout="constrained")
    legend = {}
    for axes, run in zip(
        figure.subplots(1, len(runs), sharex=True, squeeze=False)[0], runs, strict=True
    ):
        draw_panel(axes, run)
        bars, names = axes.get_legend_handles_labels()
        legend |= dict(zip(names, bars, strict=True))
    figure.suptitle("jaxdl's training speed against each peer (median and quartiles)", fontsize=11)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="a .png or an .svg file")
    options = parser.parse_args(arguments)
    draw([json.loads(path.read_text()) for path in options.runs]).savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
