"""The progress bar that training and the gradient checker share."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def can_show_bar(console: Console) -> bool:
    return console.is_terminal or console.is_jupyter


def new_bar(
    console: Console, *, refresh_per_second: float = 10, redirect_stdout: bool = True
) -> Progress:
    """A bar that leaves no trace when it stops."""
    description = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), description
    return Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=refresh_per_second,
        redirect_stdout=redirect_stdout,
    )
