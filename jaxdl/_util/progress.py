"""The progress bar that training and the gradient checker share."""

from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def can_show_bar(console: Console) -> bool:
    return console.is_terminal or console.is_jupyter


def new_bar(console: Console, **options: Any) -> Progress:
    """A bar that leaves no trace when it stops. `options` are those of `Progress`."""
    description = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), description
    return Progress(*columns, console=console, transient=True, **options)
