"""The figures that `evaluate` returns, and which way each improves."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from rich.table import Column, Table

from jaxdl._util.text import listing, render

_MAX_PRINTED_CLASSES = 20

_LOWER_IS_BETTER = ("loss", "mse", "mae", "perplexity")
_HIGHER_IS_BETTER = ("accuracy", "precision", "recall", "f1", "auc", "r2", "dice", "iou")


def improves_upwards(name: str, mode: str | None) -> bool:
    """Whether more of the figure `name`, such as "val_auc", is better."""
    if mode is None and name.endswith(_LOWER_IS_BETTER + _HIGHER_IS_BETTER):
        return name.endswith(_HIGHER_IS_BETTER)
    if mode not in ("min", "max"):
        raise ValueError(
            f"Is more {name!r} better? Give mode='max' or mode='min', or name one of jaxdl's "
            f"figures, such as 'val_loss' or 'val_accuracy'. Got mode={mode!r}."
        )
    return mode == "max"


class Evaluation(Mapping[str, Any]):
    """Metrics by name. It prints as a table.

    With several outputs it maps "loss" to the total and each output's name to an `Evaluation`;
    `evaluation["click/auc"]` reaches into these.

    Values are floats, except that "confusion_matrix" is an array of (true, predicted), a curve is a
    `Curve` or a list with one for each class, and a `Metric` gives whatever its `result` does.
    """

    def __init__(self, metrics: Mapping[str, Any]) -> None:
        self._metrics = dict(metrics)

    def __getitem__(self, name: str) -> Any:
        if name in self._metrics:
            return self._metrics[name]
        output, _, metric = str(name).rpartition("/")
        if isinstance(self._metrics.get(output), Evaluation):
            return self._metrics[output][metric]
        raise KeyError(f"{name!r} was not computed. There are: {listing(self, limit=99)}.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)

    def scalars(self) -> dict[str, float]:
        """The metrics that are single numbers, with "output/metric" names if there are several."""
        flat: dict[str, float] = {}
        for name, value in self._metrics.items():
            if isinstance(value, Evaluation):
                flat |= {f"{name}/{metric}": inner for metric, inner in value.scalars().items()}
            elif isinstance(value, float | int):
                flat[name] = value
        return flat

    def __repr__(self) -> str:
        table = Table("metric", Column("value", justify="right"))
        for name, value in self.scalars().items():
            table.add_row(name, f"{value:.6g}")
        parts = {"": self} | {f"{n}: ": v for n, v in self.items() if isinstance(v, Evaluation)}
        matrices = [
            _confusion_table(title, part["confusion_matrix"])
            for title, part in parts.items()
            if len(part.get("confusion_matrix", ())) in range(1, _MAX_PRINTED_CLASSES + 1)
        ]
        return render(table, *matrices)


def _confusion_table(title: str, matrix: np.ndarray) -> Table:
    columns = (Column(str(index), justify="right") for index in range(len(matrix)))
    table = Table(f"{title}true \\ predicted", *columns)
    for index, row in enumerate(matrix):
        table.add_row(str(index), *(f"{count:.10g}" for count in row))
    return table
