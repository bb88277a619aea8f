"""Reads `metrics=`, and finds the figures that it means for each output."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

from jaxdl._util.text import did_you_mean, listing
from jaxdl.metrics import classification, curves, protocol, regression
from jaxdl.metrics.classification import BuiltInMetric, Dice, IoU, Perplexity
from jaxdl.metrics.protocol import Figure, Metric, PerEntry

Item = str | Metric | PerEntry
Metrics = Item | Mapping[str, Item] | Sequence[Item | Mapping[str, Item]]

_TOP = re.compile(r"top_([1-9]\d*)_accuracy")
_AS_OBJECTS = {"dice": Dice(), "iou": IoU(), "perplexity": Perplexity()}
_SCORES = ("precision", "recall", "f1")
_NAMES = (
    *("accuracy", "top_5_accuracy", *_SCORES, *_AS_OBJECTS, "log_loss", "confusion_matrix"),
    *curves.figures(limited=False),
    *regression.FIGURES,
)
_ELSEWHERE = {"acc": "accuracy", "roc_auc": "auc", "average_precision": "pr_auc", "jaccard": "iou"}
# The history has these of its own.
_RESERVED = ("loss", "epoch", "step", "examples", "skipped", "bytes_sent", "non_finite")


@dataclasses.dataclass(frozen=True)
class Output:
    """What decides an output's figures. `task`, `link` and `ignore` are its loss's."""

    name: str
    task: str
    link: str | None
    units: int
    ignore: int | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """`items` by name. A name such as "click/auc" is for that output alone.

    Attributes:
      with_defaults: whether the usual figures of each output's loss come too.
    """

    items: Mapping[str, Item]
    with_defaults: bool
    top_k: int = 5
    threshold: float | None = None

    @classmethod
    def of(
        cls, metrics: Metrics | None, *, top_k: int = 5, threshold: float | None = None
    ) -> "Choice":
        """A list or a name chooses. A dict, a function or a `Metric` adds to the usual figures."""
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {top_k}.")
        classification.check_threshold(threshold)
        is_list = isinstance(metrics, list | tuple)
        listed = metrics if isinstance(metrics, list | tuple) else [metrics] * (metrics is not None)
        items: dict[str, Item] = {}
        for name, item in (pair for part in listed for pair in _named(part)):
            if name == item == "loss":  # which is always there
                continue
            if items.setdefault(name, _checked(name, item)) != item:
                raise ValueError(f"Two metrics are named {name!r}. Give a dict of name: metric.")
        return cls(items, not (is_list or isinstance(metrics, str)), top_k, threshold)

    @property
    def needs_outputs(self) -> bool:
        """False if the ranking of a large head's classes will do."""
        return self._names_a_curve or not all(
            isinstance(item, str | BuiltInMetric) for item in self.items.values()
        )

    @property
    def _names_a_curve(self) -> bool:
        names = (item.rpartition("/")[2] for item in self.items.values() if isinstance(item, str))
        return not curves.figures(limited=False).keys().isdisjoint(names)

    def figures(self, outputs: Sequence[Output]) -> dict[str, dict[str, Figure]]:
        """By output and name. It raises for a metric that fits no output."""
        found = {o.name: self._defaults(o) if self.with_defaults else {} for o in outputs}
        for full_name, item in self.items.items():
            owner, _, name = full_name.rpartition("/")
            item = item.rpartition("/")[2] if isinstance(item, str) else item
            reasons = []
            for output in (meant := [o for o in outputs if owner in ("", o.name)]):
                try:
                    found[output.name][name] = self._figure(item, output)
                except ValueError as error:
                    reasons.append(f"for {output.name!r}, {error}")
            if len(reasons) == len(meant):
                others = f"the outputs with labels are: {listing(found)}."
                raise ValueError(
                    f"The metric {full_name!r} fits no output: {' '.join(reasons) or others}"
                )
        if self.threshold is not None and not any(map(_is_yes_or_no, outputs)):
            raise ValueError("threshold= decides between yes and no, which no output here does.")
        return found

    def _defaults(self, output: Output) -> dict[str, Figure]:
        if output.task not in ("classes", "binary"):
            return dict(regression.FIGURES) if output.task == "regression" else {}
        classes = output.units if output.task == "classes" else 0
        names = [
            "accuracy",
            *[f"top_{self.top_k}_accuracy"] * (self.top_k < classes),
            *_SCORES,
            *["auc", "pr_auc"] * (output.units <= curves.MAX_AUC_CLASSES),
            *["log_loss"] * (output.link is not None),
            *["confusion_matrix"] * (classes <= classification.MAX_CONFUSION_CLASSES),
        ]
        return {name: self._figure(name, output) for name in names}

    def _figure(self, item: Item, output: Output) -> Figure:
        item = _AS_OBJECTS.get(item, item) if isinstance(item, str) else item
        if not isinstance(item, str | BuiltInMetric):
            return (
                protocol.of_metric(item) if isinstance(item, Metric) else protocol.of_function(item)
            )
        if isinstance(item, str) and item in regression.FIGURES:
            if output.task == "classes":
                raise ValueError("it compares quantities, and that output gives classes.")
            return regression.FIGURES[item]
        if output.task == "regression":
            raise ValueError("it scores classes, and that output gives quantities.")
        if output.task == "binary" and output.link is None and _needs_probabilities(item):
            raise ValueError("it needs probabilities, which the hinge loss does not give.")
        return self._of_classes(item, output)

    def _of_classes(self, item: str | BuiltInMetric, output: Output) -> Figure:
        one_unit = output.task == "other" and output.units == 1
        task = "binary" if output.task == "binary" or one_unit else "classes"
        threshold = self.threshold if _is_yes_or_no(output) else None
        if threshold is not None and output.link is not None and not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be a probability, from 0 to 1, got {threshold}.")
        is_void = output.units > 2 and output.ignore in range(output.units)
        classes = [n for n in range(output.units) if n != output.ignore] if is_void else None
        scope = classification.Scope(task, output.units, threshold, classes)
        if isinstance(item, BuiltInMetric):
            return item._figure(scope)
        if top := _TOP.fullmatch(item):
            if task == "binary":
                raise ValueError("it ranks classes, and that output gives a yes or no.")
            return classification.top_accuracy(int(top[1]))
        if item in _SCORES:
            return classification.averaged(item, scope)
        return {
            "accuracy": classification.accuracy(threshold),
            "log_loss": classification.log_loss(),
            "confusion_matrix": classification.confusion_matrix(threshold),
            **curves.figures(limited=not self._names_a_curve),
        }[item]


def _is_yes_or_no(output: Output) -> bool:
    return output.task == "binary" or (output.task != "regression" and output.units <= 2)


def _needs_probabilities(item: str | BuiltInMetric) -> bool:
    return isinstance(item, Perplexity) or item in ("log_loss", "calibration_curve")


def _named(part: object) -> Iterator[tuple[str, Item]]:
    if isinstance(part, Mapping):
        yield from part.items()
    elif isinstance(part, str):
        yield part, part
    elif isinstance(part, Metric):
        yield type(part).__name__.lower(), part
    elif callable(part) and (name := getattr(part, "__name__", "")).isidentifier():
        yield name, part
    else:
        raise TypeError(f"Name the metric {part!r} by giving a dict, as in {{'name': f}}.")


def check_name(name: object, what: str) -> None:
    if not isinstance(name, str) or name.rpartition("/")[2] in ("", *_RESERVED):
        raise ValueError(
            f"A {what} cannot be named {name!r}. Give it text that the history does not use for "
            f"itself, as it does {listing(_RESERVED, 99)}."
        )


def _checked(name: object, item: Item) -> Item:
    check_name(name, "metric")
    if isinstance(item, type):
        raise TypeError(f"The metric {item.__name__} is a class; pass an instance of it.")
    if isinstance(item, str):
        own = item.rpartition("/")[2]
        if own not in _NAMES and not _TOP.fullmatch(own):
            raise ValueError(
                f"Unknown metric {item!r}. Give a function, a jaxdl.metrics.Metric or one of: "
                f"{listing(_NAMES, 99)}.{did_you_mean(_ELSEWHERE.get(own, own), _NAMES)}"
            )
    elif not (isinstance(item, Metric) or callable(item)):
        raise TypeError(
            f"The metric {name!r} must be a name, a function or a Metric, got {item!r}."
        )
    return item
