"""What `fit` measures: its validation data, and its metrics."""

from collections.abc import Sequence
from typing import Any

from jaxdl._util.warning import warn
from jaxdl.data.types import Data
from jaxdl.fitting.listeners import PeriodicEvaluation
from jaxdl.inference.evaluation import Evaluator
from jaxdl.metrics.choice import Choice, Item, Metrics
from jaxdl.parallel import processes
from jaxdl.training.trainer import Trainer


def validator(
    trainer: Trainer, data: Data | None, batch_size: int, choice: Choice
) -> Evaluator | None:
    if isinstance(data, float):
        raise TypeError("validation takes data, not a share; MultiDataSet.split sets some aside.")
    together = trainer.placement.processes > 1 and processes.agree(data is None)
    if data is None:
        return None
    strategy = trainer.strategy
    spread = None if strategy is None else strategy.partitioning(all_processes=together)
    try:
        return Evaluator(
            trainer.net,
            data,
            batch_size,
            choice=choice,
            loss_fn=trainer.loss_fn,
            partitioning=spread,
        )
    except (TypeError, ValueError) as error:
        error.add_note("In the validation data.")
        raise


def with_named(train_metrics: Metrics, choice: Choice) -> Metrics:
    """`train_metrics` may name those of `metrics=`."""

    def resolved(item: Any) -> Item | dict[str, Item]:
        return (
            {item: choice.items[item]} if isinstance(item, str) and item in choice.items else item
        )

    listed = train_metrics if isinstance(train_metrics, list | tuple) else [train_metrics]
    return [resolved(item) for item in listed if item is not None]


def warn_of_unused(choice: Choice, trainer: Trainer, listeners: Sequence[object]) -> None:
    """For a run with no validation data."""
    unused = [
        name for name in choice.items if name not in trainer.placement.pure.figures.choice.items
    ]
    if unused and not any(isinstance(each, PeriodicEvaluation) for each in listeners):
        warn(
            "metrics= are computed on the validation data, and there is none. Give validation=, or "
            f"for the training data train_metrics={unused}."
        )
