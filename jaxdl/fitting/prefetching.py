"""Sends batches to the devices while the steps before them run."""

from collections.abc import Generator, Iterable

import jax

from jaxdl.data import batching
from jaxdl.data.dataset import MultiDataSet
from jaxdl.fitting.run import Run
from jaxdl.parallel.devices import STEPS_IN_FLIGHT
from jaxdl.training.placement.base import Placed


def _has_memory_of_its_own() -> bool:
    return jax.default_backend() != "cpu"


class Prefetcher:
    """The CPU reads NumPy's arrays where they lie, so there it only places JAX's own.

    Attributes:
      uses_thread: whether that pays.
    """

    def __init__(self, run: Run, batches: batching.Batches) -> None:
        self._place = run.trainer.placement.placer(run.train_state)
        self._is_placing = self.uses_thread = _has_memory_of_its_own()
        self._all_on_host = batches.dataset is not None

    def placed(
        self, batches: Iterable[MultiDataSet | None], *, ahead: bool
    ) -> Generator[MultiDataSet | Placed | None, None, None]:
        """Only with `ahead` may it read batches that will not be asked for."""
        if self._all_on_host and not self._is_placing:
            yield from batches
        elif ahead and self.uses_thread:
            yield from batching.prefetch(map(self._placed, batches), STEPS_IN_FLIGHT)
        else:
            yield from map(self._placed, batches)

    def _placed(self, batch: MultiDataSet | None) -> MultiDataSet | Placed | None:
        if batch is None:
            return None
        # Once one batch comes on a device, all later ones are put there too. Otherwise the step
        # would be compiled twice, for host arrays and for device arrays.
        self._is_placing = self._is_placing or batching.is_on_device(batch)
        return Placed(batch, self._place(batch)) if self._is_placing else batch
