"""Runs a batch in parts, one after another, so that only one part's activations are held."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from jaxdl._util import meshes
from jaxdl._util.masking import Sums
from jaxdl._util.types import AxisName, PyTree
from jaxdl.data.batching import round_up
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import State
from jaxdl.training.updater import unless

T = TypeVar("T")


@struct.dataclass
class Part:
    """What makes a part's loss its share of the whole batch's.

    Attributes:
      number: from 0.
      ids: its rows' places in the global batch, which decide their noise.
      weights: for each term of the loss, the whole batch's weight over the number of devices.
    """

    number: jax.Array
    ids: jax.Array
    weights: Sequence[jax.Array]

    def share(self, terms: Sequence[Sums]) -> jax.Array:
        """This part's loss. Summed over parts and averaged over devices, it is the batch's."""
        pairs = zip(terms, self.weights, strict=True)
        return jnp.asarray(sum(term.total / jnp.where(w == 0, 1, w) for term, w in pairs))


@struct.dataclass
class Partial:
    """What a part gives.

    Attributes:
      loss, sums: to be added up.
      by_row: arrays that lead with its rows, to be put together.
      seen: for observers, who get the first part's, or that where a NaN began.
    """

    loss: jax.Array
    sums: PyTree
    state: State
    by_row: PyTree = None
    seen: PyTree = None


def padded(batch: MultiDataSet, count: int) -> MultiDataSet:
    return batch.pad(round_up(len(batch), count)) if len(batch) % count else batch


def mean_weights(terms: Sequence[Sums], axis_name: AxisName) -> list[jax.Array]:
    weights = [lax.stop_gradient(term.weight) for term in terms]
    return weights if axis_name is None else lax.pmean(weights, axis_name)


def accumulate(
    run: Callable[[jax.Array, T, State], Partial], rows: T, state: State, count: int
) -> Partial:
    """`run(number, some rows, state)` for each of `count` parts, with the state passed on.

    Part k has rows k, k + count, and so on. So each part spans all devices, and holds the same rows
    however many devices and however much padding there is.
    """
    parts = jax.tree.map(lambda a: jnp.swapaxes(a.reshape(-1, count, *a.shape[1:]), 0, 1), rows)
    numbered = jnp.arange(count), parts
    shapes = jax.eval_shape(run, *jax.tree.map(lambda a: a[0], numbered), state)
    like = jax.tree.leaves(rows)

    def turn(held: Partial, part: tuple[jax.Array, T]) -> tuple[Partial, PyTree]:
        new = run(*part, held.state)
        loss, sums = jax.tree.map(jnp.add, (held.loss, held.sums), (new.loss, new.sums))
        breaks = jnp.isfinite(held.loss) & ~jnp.isfinite(new.loss)
        seen = unless((part[0] > 0) & ~breaks, new.seen, held.seen)
        return Partial(loss, sums, new.state, None, seen), new.by_row

    zeros = jax.tree.map(jnp.zeros_like, dataclasses.replace(shapes, by_row=None, state=None))
    start = dataclasses.replace(meshes.vary_like(zeros, *like), state=state)
    total, by_row = lax.scan(turn, start, numbered)
    return dataclasses.replace(
        total, by_row=jax.tree.map(lambda a: lax.collapse(jnp.swapaxes(a, 0, 1), 0, 2), by_row)
    )
