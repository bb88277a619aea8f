"""Calls the step on one device, at the least cost in Python and in buffers.

A small model's step takes tens of microseconds, and each new result adds several. So the device
gives back the loss alone, and the host works out the rest of the report where it can.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import tree_leaves

from jaxdl.data.dataset import MultiDataSet, as_dataset
from jaxdl.training.placement.packing import Packed, unpack
from jaxdl.training.placement.workspace import ReusingJit, Workspace
from jaxdl.training.step import PureStep, StepInfo

_FIELDS = tuple(field.name for field in dataclasses.fields(MultiDataSet))
_fields_of = operator.attrgetter(*_FIELDS)
_ROW_MASK = _FIELDS.index("row_mask")
_ABSENT = (None,) * (len(_FIELDS) - 2)
_NO_BYTES = np.float32(0)


def compile_step(
    pure: PureStep, observers: Sequence[Any], workspace: Workspace
) -> Callable[..., Any]:
    """A function `(packed state, batch) -> (packed state, info)` that consumes the state."""

    def compiled(counts_rows: bool) -> ReusingJit:
        def train_step(ts: Packed, fields: tuple[Any, ...]) -> Any:
            batch = MultiDataSet(**dict(zip(_FIELDS, fields, strict=True)))
            new, info = pure.step(ts, batch, None, observers)
            return new, info.loss, info.examples if counts_rows else None

        return ReusingJit(train_step, workspace)

    counting, plain = compiled(True), compiled(False)

    def step(ts: Packed, batch: Any) -> tuple[Packed, StepInfo]:
        fields = _fields(batch)
        mask = fields[_ROW_MASK]
        if pure.augment is None and (mask is None or type(mask) is np.ndarray):
            new, loss, _ = plain(ts, fields)
            rows = tree_leaves(fields[0])[0].shape[0] if mask is None else np.count_nonzero(mask)
            examples = np.int32(rows)
        else:
            new, loss, examples = counting(ts, fields)
        new.steps = _steps(new) if ts.steps is None else ts.steps + 1
        ts.steps = None
        return new, StepInfo(loss, new.steps, examples, _NO_BYTES)

    return step


def _fields(batch: Any) -> tuple[Any, ...]:
    """A pair of arrays is checked once, when it is traced."""
    if type(batch) is tuple and len(batch) == 2 and all(map(_is_array, tree_leaves(batch))):
        return batch + _ABSENT
    return _fields_of(as_dataset(batch))


def _is_array(leaf: Any) -> bool:
    numeric = leaf.dtype.kind in "biuf" if type(leaf) is np.ndarray else isinstance(leaf, jax.Array)
    return numeric and leaf.ndim > 0


def _steps(ts: Packed) -> Any:
    steps = _read_steps(ts)
    return steps if isinstance(steps, jax.core.Tracer) else np.int32(steps)


@jax.jit
def _read_steps(ts: Packed) -> jax.Array:
    return unpack(ts).step
