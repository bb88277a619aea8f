"""The figures of a run, by epoch and by step."""

import array
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np


class History(Mapping[str, list[float]]):
    """Maps "epoch", "step", "loss", "val_loss", "val_accuracy" and so on to a value per epoch.

    "loss" is the mean over the epoch's rows. A run that ends within an epoch gets a last entry for
    that part. With `validate_every` the entries are that many steps apart instead.
    `pandas.DataFrame(dict(history))` gives a table; so does `history.steps`.
    """

    def __init__(self) -> None:
        self.epoch_rows: list[dict[str, float]] = []
        self._steps: dict[str, array.array[float]] = {}

    @property
    def steps(self) -> dict[str, np.ndarray]:
        """A value per step: "loss", "examples", "skipped", the step's figures, a strategy's."""
        return {name: np.array(values) for name, values in self._steps.items()}

    def __getitem__(self, name: str) -> list[float]:
        if name not in self._names():
            raise KeyError(f"{name!r} is not in this history, which has: {', '.join(self)}.")
        return [row.get(name, math.nan) for row in self.epoch_rows]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return f"History({dict(self)})"

    def _names(self) -> dict[str, None]:
        return dict.fromkeys(name for row in self.epoch_rows for name in row)

    # The rest is for `fit`, and not public.

    def add_step(self, figures: Mapping[str, float]) -> None:
        # After a resume under another strategy, figures may begin or end in mid-run.
        for name in [name for name in figures if name not in self._steps]:
            self._steps[name] = array.array("d", [math.nan]) * len(self._steps.get("loss", ()))
        for name, values in self._steps.items():
            values.append(figures.get(name, math.nan))

    def add_steps(self, figures: Mapping[str, np.ndarray]) -> None:
        if count := len(figures["loss"]):
            self.add_step({name: column[0] for name, column in figures.items()})
            for name, values in self._steps.items():
                column = figures.get(name, np.full(count, math.nan))
                values.frombytes(column[1:].astype(np.float64).tobytes())

    def add_epoch(self, figures: Mapping[str, float]) -> None:
        self.epoch_rows.append(dict(figures))

    @property
    def last_entry_step(self) -> int:
        return int(self.epoch_rows[-1]["step"]) if self.epoch_rows else 0

    def latest(self, names: Iterable[str]) -> dict[str, float]:
        return {name: self._steps[name][-1] for name in names if self._steps.get(name)}

    def streak(self, name: str) -> int:
        """For how many of the latest steps that figure has been 1."""
        ones = itertools.takewhile(lambda value: value == 1, reversed(self._steps.get(name, ())))
        return sum(1 for _ in ones)

    def loss_at(self, step: int) -> float:
        return self._steps["loss"][step - 1]

    def step_rows(self, start: int) -> list[dict[str, float]]:
        columns = zip(*(values[start:] for values in self._steps.values()), strict=True)
        rows = (dict(zip(self._steps, values, strict=True)) for values in columns)
        return [{"step": step, **row} for step, row in enumerate(rows, start + 1)]

    def means(self, count: int) -> dict[str, float]:
        """The figures of the last `count` steps, averaged (the loss by rows), and their rows."""
        recent = {name: np.array(values[-count:]) for name, values in self._steps.items()}
        losses, examples = recent.pop("loss"), recent.pop("examples")
        counted = np.isfinite(losses)  # the others were skipped
        losses, examples = losses[counted], examples[counted]
        loss = (losses * examples).sum() / max(examples.sum(), 1) if counted.any() else math.nan
        return {
            "loss": float(loss),
            "examples": float(examples.sum()),
            **{name: _mean_of_known(values) for name, values in recent.items()},
        }

    @classmethod
    def join(cls, parts: Sequence["History"], counter: str) -> "History":
        epochs = [{counter: n, **row} for n, part in enumerate(parts) for row in part.epoch_rows]
        steps = {name: np.concatenate([p.steps[name] for p in parts]) for name in parts[0].steps}
        return cls.restore(epochs, steps)

    @classmethod
    def restore(
        cls, epochs: list[dict[str, float]], steps: Mapping[str, Iterable[float]]
    ) -> "History":
        history = cls()
        history.epoch_rows = list(epochs)
        history._steps = {name: array.array("d", values) for name, values in steps.items()}
        return history


def _mean_of_known(values: np.ndarray) -> float:
    """A step that lacks a figure has NaN for it."""
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))
