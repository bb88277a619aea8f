"""Holds back an error from outside the step until the run is saved."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any, TypeVar

from jaxdl.fitting.interruption import Interruption
from jaxdl.parallel import processes

T = TypeVar("T")

_END: Any = object()
_LEAST_PATIENCE = 20  # seconds


class HeldFailure:
    """`with failure:` notes what its block raises and goes on. The loop then stops, and saves.

    A save takes all processes, so one that has failed keeps up with the others until they know.

    Args:
      held: False lets every error through at once, for a run that has nowhere to save.
      alone: whether the run has one process.
    """

    def __init__(self, interruption: Interruption, *, held: bool, alone: bool) -> None:
        self._interruption, self._held, self.alone = interruption, held, alone
        self.error: BaseException | None = None
        self._elsewhere = False
        self._deadline = contextlib.ExitStack()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return error is not None and self.note(error)

    def note(self, error: BaseException) -> bool:
        """Whether it is held back. Only the first is kept: later ones tend to follow from it."""
        second_signal = self._interruption.received and not isinstance(error, Exception)
        if not self._held or second_signal:
            return False
        if self.error is None:
            self.error = error
            if not self.alone:  # the others may be waiting in a collective that this one skipped
                print("jaxdl: trying to save the run after this error:", file=sys.stderr)
                traceback.print_exception(error)
                patience = max(_LEAST_PATIENCE, 3 * processes.longest_silence())
                self._deadline.enter_context(processes.watchdog(patience))
        return True

    @property
    def if_alone(self) -> contextlib.AbstractContextManager[None]:
        return self if self.alone else contextlib.nullcontext()

    def guarding(self, items: Iterator[T]) -> Iterator[T | None]:
        """`items`, with a last None in place of one that could not be had."""
        while True:
            item = None
            with self:
                item = next(items, _END)
            if item is _END:
                return
            yield item
            if item is None:
                return

    def on_any_process(self, flag: bool) -> bool:
        if self.alone or not self._held:
            return flag
        flag = bool(processes.gather([flag]).any())
        self._deadline.close()
        return flag

    def anywhere(self) -> bool:
        """Whether any process has failed. All must ask at the same point."""
        self._elsewhere = self.on_any_process(self.error is not None)
        return self._elsewhere

    @contextlib.contextmanager
    def raised_afterwards(self) -> Iterator[None]:
        """The error is raised as itself, even if the run then could not be saved."""
        try:
            with self._deadline:
                yield
        except Exception as later:
            if self.error is None:
                raise
            if str(later) != str(self.error):
                self.error.add_note(f"The run could not be saved after this: {later!r}")
        if self.error is not None:
            raise self.error
        if self._elsewhere:
            raise RuntimeError("Another process has failed; see its output. The run is saved.")
