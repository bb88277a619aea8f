"""Listeners for `fit`. One of your own is any object with some of these methods:

- `on_fit_start(run)`, `on_step(run)`, `on_epoch_end(run)`, `on_fit_end(run)`: see `Run`.
- `close()`: called last, after an error too.
- `state_dict()` and `load_state_dict(state)`: what checkpoints keep of it, as dicts, lists and
  tuples of arrays, numbers and text. `flush()` is called before a checkpoint is written.
- `observes(step)` and `observe(trace)`: where the first is true for a coming step, counted from 1,
  that step runs a variant with the second traced into it; see `StepTrace`.
"""

from jaxdl.fitting.listeners import CSVLog, EarlyStopping, PeriodicEvaluation, ScoreLog, Throughput
from jaxdl.fitting.plateau import ReduceOnPlateau
from jaxdl.fitting.run import Run
from jaxdl.training.step import StepTrace

__all__ = [
    "CSVLog",
    "EarlyStopping",
    "PeriodicEvaluation",
    "ReduceOnPlateau",
    "Run",
    "ScoreLog",
    "StepTrace",
    "Throughput",
]
