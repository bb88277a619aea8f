"""Shows how far a long check is, on stderr: a bar on a terminal, plain lines elsewhere."""

import time

from rich.console import Console

from jaxdl._util.progress import can_show_bar, new_bar

_SECONDS_BEFORE_BAR = 2.0
_SECONDS_BETWEEN_LINES = 10.0


class CheckProgress:
    """Silent until the check has run for a while."""

    def __init__(self, total: int, *, enabled: bool) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, quiet=not enabled)
        self._interactive = enabled and can_show_bar(self._console)
        self._bar = new_bar(self._console, redirect_stdout=False)
        self._task = self._bar.add_task("", total=total)
        self._total, self._done = total, 0
        self._quiet_since = time.monotonic()

    def advance(self, count: int, path: str) -> None:
        self._done += count
        self._bar.update(self._task, completed=self._done, description=path)
        waited = time.monotonic() - self._quiet_since
        if self._interactive and waited >= _SECONDS_BEFORE_BAR:
            self._bar.start()
        elif waited >= _SECONDS_BETWEEN_LINES:
            self._console.print(f"Checking gradients: {self._done:,} of {self._total:,}, at {path}")
            self._quiet_since = time.monotonic()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
