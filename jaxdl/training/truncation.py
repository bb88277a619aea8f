"""Truncated back-propagation: a step cuts its batch along time, and updates after each piece."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl._util import masking, meshes
from jaxdl._util.text import listing
from jaxdl._util.types import Array, PyTree
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Carry, Params
from jaxdl.network import carry as carrying
from jaxdl.network import feeding, objective, shapes
from jaxdl.network.plan import Plan
from jaxdl.training.task import Piece, Update
from jaxdl.training.updater import unless

S = TypeVar("S")
# Between pieces: the state, the carry, what observers will see, and whether a loss was not finite.
Held = tuple[S, Carry, dict[str, PyTree], jax.Array]

_PER_STEP = (
    "To train on one label a sequence, let the output keep its time axis, repeat the label along "
    "it, and give label_masks= that are True at each row's last step. Or leave truncate= out."
)


@dataclasses.dataclass(frozen=True)
class Truncation:
    """Cuts batches for `plan` into pieces of `size` time steps."""

    plan: Plan
    size: int

    def first_piece(self, sample: MultiDataSet) -> MultiDataSet:
        """Its shapes. Raises for a network or data that cannot be cut."""
        return jax.eval_shape(lambda batch: self._cutter(batch)(0), sample)

    def run(
        self,
        update: Callable[[S, MultiDataSet, Piece], tuple[S, Update]],
        ts: S,
        batch: MultiDataSet,
        params: Params,
        observed: bool,
    ) -> tuple[S, Update]:
        """Threads `ts` through an `update` for each piece, and reports them as one.

        No gradient passes from piece to piece, since each `update` takes its own.
        """
        cut, length = self._cutter(batch), self._length(batch)
        size = min(self.size, length)

        def from_step(first: int | jax.Array, ts: S, carry: Carry) -> tuple[S, Update]:
            return update(ts, cut(first), Piece(carry, _inside(len(batch), first, size, length)))

        def turn(held: Held[S], first: jax.Array) -> tuple[Held[S], Update]:
            ts, carry, seen, is_broken = held
            ts, done = from_step(first, ts, carry)
            # Observers get the last piece that has labels, or the first whose loss is not finite.
            if seen:
                seen = unless(is_broken | ((done.weight == 0) & (first > 0)), done.seen, seen)
                is_broken |= ~jnp.isfinite(done.loss)
            assert done.carry is not None
            return (ts, done.carry, seen, is_broken), dataclasses.replace(done, carry=None, seen={})

        carry = self._pieces(batch).start(length, feeding.float_dtype((params, batch.features), {}))
        carry = meshes.vary_like(carry, *jax.tree.leaves((batch, params)))
        seen = jax.eval_shape(from_step, 0, ts, carry)[1].seen if observed else {}
        start = ts, carry, jax.tree.map(jnp.zeros_like, seen), jnp.bool_(False)
        (ts, _, seen, _), each = lax.scan(turn, start, jnp.arange(0, length, size))
        return ts, dataclasses.replace(_joined(each), seen=seen)

    def _pieces(self, batch: MultiDataSet) -> carrying.Pieces:
        values = shapes.infer(self.plan, batch).values
        for name in self.plan.scored:
            if (y := values[self.plan.outputs[name]].y).ndim < 3:
                raise ValueError(
                    f"truncate= needs outputs of (batch, time, units), but {name!r} gives "
                    f"{y.shape}. {_PER_STEP}"
                )
        try:
            return carrying.pieces(self.plan, batch)
        except ValueError as error:
            raise ValueError(f"truncate= runs the network piece by piece. {error}") from error

    def _length(self, batch: MultiDataSet) -> int:
        """That of the inputs that come in pieces. The outputs and their labels must have it too."""
        plan, pieces = self.plan, self._pieces(batch)
        values = shapes.infer(plan, batch).values
        lengths = {name: values[name].y.shape[1] for name in pieces.inputs}
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"truncate= cuts all sequences at the same steps, but their lengths are {lengths}. "
                "Give what holds for a whole row as (batch, features), through RepeatOverTime."
            )
        (length,) = set(lengths.values())
        for name, target in objective.targets(plan, batch).items():
            read = {i for step in plan.leading_to([plan.outputs[name]]) for i in step.inputs}
            if read.isdisjoint(pieces.inputs) or target.labels.shape[1:2] != (length,):
                raise ValueError(
                    f"truncate= needs an output and a label for each of the {length} steps of "
                    f"{listing(pieces.inputs)}, which {name!r}, with labels of "
                    f"{target.labels.shape}, does not have. {_PER_STEP}"
                )
        return length

    def _cutter(self, batch: MultiDataSet) -> Callable[[int | jax.Array], MultiDataSet]:
        """A function from a time step to the piece that begins there. All have one shape."""
        timed, length = self._pieces(batch).inputs, self._length(batch)
        inputs, targets = feeding.features(self.plan, batch), objective.targets(self.plan, batch)
        size = min(self.size, length)

        def cut(first: int | jax.Array) -> MultiDataSet:
            inside = _inside(len(batch), first, size, length)
            part = functools.partial(_part, first=first, size=size, length=length)
            return batch.replace(
                features={n: part(x) if n in timed else x for n, (x, _) in inputs.items()},
                feature_masks={
                    n: masking.combine(part(mask), inside) if n in timed else mask
                    for n, (_, mask) in inputs.items()
                },
                labels={name: part(target.labels) for name, target in targets.items()},
                label_masks={name: part(target.mask) for name, target in targets.items()},
                weights=jax.tree.map(part, batch.weights),
            )

        return cut


def _joined(each: Update) -> Update:
    """From stacks with a row for each piece. The loss is the mean over all their labels."""
    assert each.weight is not None
    last = jax.tree.map(lambda stack: stack[-1], each)
    has_labels = (each.weight > 0).astype(jnp.float32)
    return dataclasses.replace(
        last,
        loss=masking.weighted_mean(each.loss, each.weight),
        sums=jax.tree.map(lambda stack: stack.sum(0), each.sums),
        bytes_sent=None if each.bytes_sent is None else each.bytes_sent.sum(),
        sharing=each.sharing and last.sharing.replace(non_finite=each.sharing.non_finite.sum()),
        skipped=None if each.skipped is None else masking.weighted_mean(each.skipped, has_labels),
    )


def _inside(rows: int, first: int | jax.Array, size: int, length: int) -> jax.Array | None:
    if length % size == 0:
        return None
    return jnp.broadcast_to((first + jnp.arange(size) < length)[None], (rows, size))


def _part(array: Array | None, first: int | jax.Array, size: int, length: int) -> Array | None:
    """`size` steps from `first` on, with zeros past the end. What has no time axis stays whole."""
    if array is None or array.ndim < 2:
        return array
    if array.shape[1] != length:
        raise ValueError(
            f"The sequences have {length} steps, which a label mask or weights of shape "
            f"{array.shape} do not fit."
        )
    steps = first + jnp.arange(size)
    return jnp.take(array, steps, axis=1, mode="fill", fill_value=array.dtype.type(0).item())
