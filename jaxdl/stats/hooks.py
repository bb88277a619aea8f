"""What `StatsListener` reads of the arguments that `fit` gives its listeners.

This package imports nothing of the engine, so it cannot name the engine's own classes.
"""

from typing import Any, Protocol


class FitRun(Protocol):
    """A `jaxdl.listeners.Run`."""

    trainer: Any
    history: Any
    info: Any
    step: int
    final_step: int | None
    recent_loss: float | None
    metrics: dict[str, float]
    evaluations: list[tuple[int, dict[str, float]]]
    options: dict[str, object]
    stop_reason: str | None
    is_chief: bool
    is_interrupted: bool

    @property
    def train_state(self) -> object: ...
