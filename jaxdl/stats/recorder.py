"""Recorder: statistics from inside anyone's compiled step."""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdl._util.platforms import cpu_device
from jaxdl._util.types import Array, AxisName, PyTree, Scalar
from jaxdl.stats import learning_rates
from jaxdl.stats.config import KINDS, StatsConfig, as_config
from jaxdl.stats.learning_rates import Rates
from jaxdl.stats.measuring import Measurement, Packing, as_scalars, reduce_arrays
from jaxdl.stats.samples import Masks, Measurable, arrays_by_path, shape_of
from jaxdl.stats.settings import as_settings
from jaxdl.stats.storage import Location, check_location
from jaxdl.stats.writer import Sink, Worker, Writer

INTERRUPTIONS = (KeyboardInterrupt, SystemExit)  # the second is what handlers of SIGTERM raise

_log = logging.getLogger(__name__)
_STALE_STEP = (
    "A report is dropped: this step was compiled with a Recorder that is now closed. "
    "Define and jit the step anew for each Recorder."
)


class Recorder:
    """Records a run of any model. Use it in a `with` block, whose end delivers every report.

    Args:
      run: a folder or a `MemoryStorage`. Another run's reports in the folder are moved to a
        folder `earlier-N` within it; see `start` for resuming.
      config: what is measured, and how often.
      sinks: functions that are given each `Report`, in order, on a thread of the recorder's. An
        error in one is raised by the next call to `note_step`, `flush` or `close`.
      writes: whether this process stores the reports. By default the first process does. All
        must call `record`.
      settings: what tells this run from others, such as `{"width": 64}`; see `RunInfo`.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jaxdl import stats
      >>> means = stats.Measures.only(mean=True)
      >>> config = stats.StatsConfig(reporting_frequency=2, gradients=means)
      >>> with stats.Recorder("runs/a", config) as recorder:
      ...
      ...     @jax.jit
      ...     def train_step(step, w):
      ...         loss, grad = jax.value_and_grad(lambda w: (w**2).sum())(w)
      ...         recorder.record(step, loss, grads={"w": grad})
      ...         return w - 0.25 * grad
      ...
      ...     w = jnp.ones(3)
      ...     for step in range(1, 5):
      ...         w = train_step(step, w)
      >>> [(report.step, report.gradients["w"].mean) for report in stats.read("runs/a")]
      [(2, 1.0), (4, 0.25)]
    """

    def __init__(
        self,
        run: Location,
        config: StatsConfig | None = None,
        *,
        sinks: Sequence[Sink] = (),
        writes: bool | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        check_location(run)
        cpu_device("Statistics leave the device through a callback, which needs")
        self.config, sinks = as_config(config), checked_sinks(sinks)
        writes = jax.process_index() == 0 if writes is None else writes
        plain = as_settings(settings)
        self._writer = Writer(run, self.config, sinks, plain) if writes else None
        self._worker = Worker()
        self._closed = False

    def start(
        self,
        *,
        step: int = 0,
        examples: int | None = None,
        model: Mapping[str, object] | None = None,
    ) -> None:
        """Says that `step` steps, of `examples` examples in all, were taken before.

        From step 0 a new run begins; otherwise stored reports of later steps are dropped. Without
        this call, a first report that follows stored ones of the same config resumes them.
        `model` is plain data as in `RunInfo`, which lets the dashboard draw a graph.
        """
        _check_model(model or {})
        self._submit(Writer.start, int(step), examples, model or {})
        self._worker.wait()

    @overload
    def due(self, step: int) -> bool: ...
    @overload
    def due(self, step: np.integer | Array) -> np.bool | Array: ...
    def due(self, step: int | np.integer | Array) -> bool | np.bool | Array:
        """Whether `step` is a reporting step."""
        return step % self.config.reporting_frequency == 0

    def record(
        self,
        step: Scalar,
        loss: Scalar,
        *,
        params: PyTree = None,
        grads: PyTree = None,
        updates: PyTree = None,
        activations: PyTree = None,
        scalars: Mapping[str, Scalar] | None = None,
        axis_name: AxisName = None,
        mask: Masks = None,
        examples: Scalar | None = None,
        opt_state: PyTree = None,
        learning_rate: Rates | None = None,
        sharing: object = None,
        conditional: bool = True,
        force: bool | jax.Array = False,
    ) -> None:
        """Measures this step if it is due or its loss is not finite. Call it in every step.

        Args:
          step, loss: scalars. Steps count from 1.
          params, grads, updates, activations: any pytrees. Params are those before the update.
          scalars: figures of your own, by name.
          axis_name: of the `pmap` or `shard_map` around the call. The loss is averaged over the
            devices and the activations are pooled; all else is the first device's.
          mask: for the activations, False for padding; one for all, or one by path.
          examples: how many the whole step trained on, for the throughput.
          opt_state: after the update, for the rates that `optax.inject_hyperparams` keeps in it.
          learning_rate: otherwise this step's rate, or a mapping from globs of paths to rates.
          sharing: the figures of a parallel step, as a mapping or a dataclass.
          conditional: False leaves out the `lax.cond`, for a variant of your step that you run
            only when it is `due`. The other steps then cost nothing.
          force: measures this step though it is not due, as in `force=step == last_step`.
        """
        self._check_open()
        step = jnp.asarray(step)
        if step.shape or not jnp.issubdtype(step.dtype, jnp.integer):
            raise TypeError(f"step must be one integer, got {step.dtype} of shape {step.shape}.")
        loss = lax.stop_gradient(as_scalars("record", {"loss": loss})["loss"])
        if axis_name is not None:
            loss = lax.pmean(loss, axis_name)
        trees = (params, grads, updates, activations)
        arrays = {kind: arrays_by_path(tree) for kind, tree in zip(KINDS, trees, strict=True)}
        rates, groups = self._learning_rates(arrays, opt_state, learning_rate)
        figures = {
            "scalars": as_scalars("scalars", scalars or {}),
            "learning_rates": as_scalars("learning rates", rates),
            "sharing": as_scalars("sharing", scalar_fields(sharing) if self.config.sharing else {}),
        }
        if examples is not None:
            as_scalars("record", {"examples": examples})
            examples = jnp.asarray(examples, "int32")
        # A NaN is also searched for outside the samples, but only under a `cond`: without one,
        # that would force XLA to compute the whole of each activation.
        is_broken = ~jnp.isfinite(loss) if conditional else None
        if jnp.ndim(force) or not jnp.issubdtype(jnp.result_type(force), jnp.bool):
            raise TypeError(f"force must be one bool, such as step == 100; got {force!r}.")
        wanted = True if is_broken is None else (is_broken | self.due(step) | force)

        def measure() -> None:
            stacks, order = reduce_arrays(self.config, arrays, mask, axis_name, is_broken)
            found = Measurement(step, loss, examples, stacks, figures, order, tuple(groups.items()))
            is_first = axis_name is None or lax.axis_index(axis_name) == 0
            self._send(found, arrays, wanted & is_first)

        if isinstance(wanted, jax.core.Tracer):
            lax.cond(wanted, measure, lambda: None)
        elif wanted:
            measure()

    def _learning_rates(
        self,
        arrays: Mapping[str, Mapping[str, Measurable]],
        opt_state: PyTree,
        learning_rate: Rates | None,
    ) -> tuple[dict[str, Scalar], dict[str, str]]:
        if not self.config.learning_rates:
            return {}, {}
        trained = list(arrays["updates"] or arrays["gradients"] or arrays["parameters"])
        if learning_rate is not None:
            return learning_rates.given_rates(learning_rate, trained)
        return learning_rates.injected_rates(opt_state, trained)

    def _send(
        self,
        measurement: Measurement,
        arrays: Mapping[str, Mapping[str, Measurable]],
        wanted: jax.Array | bool,
    ) -> None:
        packing, vectors = Packing.pack(lax.stop_gradient(measurement))
        shapes = {
            kind: {path: list(shape_of(leaf)) for path, leaf in arrays[kind].items()}
            for kind in ("parameters", "updates", "activations")
        }

        # It only queues: an error in a callback would lose its type and could spoil later steps.
        def arrive(vectors: Mapping[str, Array]) -> None:
            if self._closed:
                _log.warning(_STALE_STEP)
            elif self._writer is not None:
                copies = {dtype: np.array(vector) for dtype, vector in vectors.items()}
                now = time.perf_counter()
                self._worker.submit(self._writer.receive, packing, copies, shapes, now)

        def arrive_if(is_wanted: Array, vectors: Mapping[str, Array]) -> None:
            if is_wanted:  # every device calls, and under `vmap` so does a branch not taken
                arrive(vectors)

        if isinstance(wanted, jax.core.Tracer):
            jax.debug.callback(arrive_if, wanted, vectors)
        else:
            jax.debug.callback(arrive, vectors)

    def note_step(
        self,
        step: int,
        loss: Scalar,
        *,
        examples: Scalar | None = None,
        bytes_sent: Scalar | None = None,
    ) -> None:
        """Optional, on the host after each step; it does not wait for the device.

        It makes the count of examples exact where batches differ in size, gives the mean of the
        bytes sent between reports, and finds the first non-finite loss among unmeasured steps.
        """
        self._worker.raise_error()
        if self._writer is not None:
            self._writer.count_step(step, loss, examples, bytes_sent)

    def add_evaluation(self, step: int, figures: Mapping[str, Scalar]) -> None:
        """On the host, stores figures such as "val_loss" that were found after `step`.

        A second call for the same step adds to the first's figures.
        """
        for name, value in figures.items():
            if np.ndim(value):
                raise ValueError(
                    f"add_evaluation: {name!r} must be a scalar, got shape {np.shape(value)}."
                )
        numbers = {name: float(value) for name, value in figures.items() if name != "step"}
        jax.effects_barrier()
        self._submit(Writer.add_evaluation, int(step), numbers)

    def _note_stop(self, reason: str) -> None:
        self._submit(Writer.note_stop, reason)

    def flush(self) -> None:
        """Waits until every step that has been started is stored and the sinks have had it."""
        jax.effects_barrier()
        self._submit(Writer.flush)
        self._worker.wait()

    def close(self, *, failed: bool = False, interrupted: bool = False) -> None:
        """Flushes, and marks the run as finished, as failed, or as interrupted from outside."""
        if self._closed:
            return
        try:
            self.flush()
        except jax.errors.JaxRuntimeError:
            if not (failed or interrupted):  # otherwise another error is on its way to the caller
                raise
        finally:
            self._closed = True
            self._worker.stop()
            if self._writer is not None:
                status = "interrupted" if interrupted else "finished"
                self._writer.close("failed" if failed or self._worker.failed else status)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        interrupted = error_type is not None and issubclass(error_type, INTERRUPTIONS)
        self.close(failed=error_type is not None and not interrupted, interrupted=interrupted)

    def _submit(self, method: Callable[..., None], *args: object) -> None:
        self._check_open()
        if self._writer is not None:
            self._worker.submit(method, self._writer, *args)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("This Recorder is closed. Train inside its `with` block.")


def _check_model(model: Mapping[str, Any]) -> None:
    for node in model.get("nodes", ()):
        if not isinstance(node, Mapping) or not {"path", "layer", "inputs"} <= node.keys():
            raise ValueError(
                f"A model's node is a dict with 'path', 'layer' and 'inputs', got {node!r}."
            )


def checked_sinks(sinks: Sequence[Sink]) -> tuple[Sink, ...]:
    if not isinstance(sinks, list | tuple) or not all(map(callable, sinks)):
        raise TypeError(f"sinks must be a list of functions that take a report, got {sinks!r}.")
    return tuple(sinks)


def scalar_fields(figures: Any) -> dict[str, Scalar]:
    """The scalars of a dataclass, whose other fields are left out, or all of a mapping."""
    if not dataclasses.is_dataclass(figures):
        return dict(figures or {})
    values = {field.name: getattr(figures, field.name) for field in dataclasses.fields(figures)}
    return {name: value for name, value in values.items() if getattr(value, "shape", None) == ()}
