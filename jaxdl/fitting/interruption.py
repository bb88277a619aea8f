"""Lets a run be saved before a signal ends it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn


class Interruption:
    """Holds back SIGTERM and Ctrl-C until the run is saved. A second one takes effect at once."""

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) != signal.SIG_IGN:
                    self._handlers[number] = signal.signal(number, self._note)
        try:
            yield
        finally:
            for held, handler in self._handlers.items():
                signal.signal(held, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received:
            self.deliver(number)
        self.received = number

    def deliver(self, number: int) -> NoReturn:
        """Does what the signal would have done, and ends the run whatever that was."""
        handler = self._handlers.get(number)
        if callable(handler):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
