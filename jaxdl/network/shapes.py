"""Shape inference: what a network's variables and values look like, without computing them."""

import dataclasses
import functools

import jax

from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Params, State
from jaxdl.network import executor, feeding
from jaxdl.network.executor import Value
from jaxdl.network.plan import Plan


@dataclasses.dataclass(frozen=True)
class Shapes:
    """Pytrees of `ShapeDtypeStruct`s."""

    params: Params
    state: State
    values: dict[str, Value]


def abstract(batch: MultiDataSet, rows: int | None = None) -> MultiDataSet:
    """The shapes and dtypes of `batch`, with `rows` rows if given."""
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(
            (a.shape[0] if rows is None else rows, *a.shape[1:]),
            jax.dtypes.canonicalize_dtype(a.dtype),
        ),
        batch,
    )


def abstract_inputs(plan: Plan, batch: MultiDataSet) -> dict[str, Value]:
    return jax.eval_shape(lambda batch: feeding.entry_values(plan, batch, None), abstract(batch))


def infer(plan: Plan, batch: MultiDataSet, rows: int | None = None) -> Shapes:
    leaves, structure = jax.tree.flatten(abstract(batch, rows))
    return _infer(plan, structure, tuple(leaves))


@functools.lru_cache(maxsize=64)
def _infer(
    plan: Plan, structure: jax.tree_util.PyTreeDef, leaves: tuple[jax.ShapeDtypeStruct, ...]
) -> Shapes:
    inputs = abstract_inputs(plan, jax.tree.unflatten(structure, leaves))
    values: dict[str, Value] = {}

    def variables() -> tuple[Params, State]:
        params, state, found = executor.initialize(plan, jax.random.key(0), inputs)
        values.update(found)  # already abstract
        return params, state

    params, state = jax.eval_shape(variables)
    # The result is cached, so it must not refer to whichever mesh is current now.
    return Shapes(*jax.tree.map(_unplaced, (params, state, values)))


def _unplaced(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)
