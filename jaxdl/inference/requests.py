"""The fast path of `predict` for plain arrays: work that depends only on shapes is cached."""

import collections
import dataclasses
import functools

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.tree_util import PyTreeDef, tree_flatten, tree_leaves

from jaxdl.data.dataset import MultiDataSet
from jaxdl.inference.padding import bucket, largest_array, rows_to_pad_to
from jaxdl.inference.programs import BatchFunction
from jaxdl.layers import Embedding
from jaxdl.layers.base import Params, State
from jaxdl.network import feeding
from jaxdl.network.plan import Plan
from jaxdl.network.user_code import has_user_code
from jaxdl.parallel.devices import STEPS_IN_FLIGHT

Kinds = tuple[tuple[tuple[int, ...], np.dtype], ...]  # each array's shape and dtype
Range = tuple[int, int, int]  # an array's place, its least value and its greatest

_ONE_ARRAY = jax.tree.structure(0)


@dataclasses.dataclass
class _Route:
    program: jax.stages.Wrapped
    ranges: list[Range]
    rows: int
    padded: int | None = None


def answer(
    f: BatchFunction, plan: Plan, params: Params, state: State, inputs: object, batch_size: int
) -> dict[str, np.ndarray] | None:
    """`f` of NumPy's arrays. None for anything unusual, which is left to the general path."""
    if type(inputs) is np.ndarray:
        arrays, structure = [inputs], _ONE_ARRAY
    elif type(inputs) in (dict, MultiDataSet) or _lists_inputs(plan, inputs):
        arrays, structure = tree_flatten(inputs)
    else:
        return None
    if not arrays or any(type(a) is not np.ndarray or not a.ndim for a in arrays):
        return None
    rows = len(arrays[0])
    if type(batch_size) is not int or min(rows, batch_size) < 1:
        return None
    if has_user_code(plan) or _on_mesh(params):
        return None
    if any(len(array) != rows for array in arrays):
        return None
    kinds = tuple([(a[:batch_size].shape, a.dtype) for a in arrays])
    if (route := _route(f, plan, structure, kinds)) is None:
        return None
    for place, least, greatest in route.ranges:
        if not least <= arrays[place].min() <= arrays[place].max() <= greatest:
            return None
    if route.padded is None:
        try:
            route.padded = _rows_to_run(route, params, state, kinds, batch_size)
        except (TypeError, ValueError):  # whose message has the padded shapes
            return None
    if rows > batch_size:
        joined = _in_batches(route, params, state, arrays)
        return {name: joined[name] for name in plan.outputs}
    if route.padded > rows:  # built-in layers treat each row alone, so no mask is needed
        padded = np.minimum(np.arange(route.padded), rows - 1)
        arrays = [array[padded] for array in arrays]
    outputs = route.program(params, state, *arrays)
    return {name: np.array(outputs[name])[:rows] for name in plan.outputs}


def _in_batches(
    route: _Route, params: Params, state: State, arrays: list[np.ndarray]
) -> dict[str, np.ndarray]:
    """The last batch overlaps the one before it, and so needs no padding."""
    rows, size, joined = len(arrays[0]), route.rows, {}
    waiting: collections.deque[tuple[slice, dict[str, jax.Array]]] = collections.deque()
    for start in range(0, rows, size):
        end = min(start + size, rows)
        part = slice(end - size, end)
        waiting.append((part, route.program(params, state, *[array[part] for array in arrays])))
        while len(waiting) > (STEPS_IN_FLIGHT if end < rows else 0):
            part, outputs = waiting.popleft()
            for name, y in outputs.items():
                if name not in joined:
                    joined[name] = np.empty((rows, *y.shape[1:]), y.dtype)
                joined[name][part] = y
    return joined


def _lists_inputs(plan: Plan, inputs: object) -> bool:
    return isinstance(inputs, list | tuple) and len(inputs) == len(plan.inputs) > 1


def _on_mesh(params: Params) -> bool:
    return NamedSharding in [type(getattr(leaf, "sharding", None)) for leaf in tree_leaves(params)]


@functools.lru_cache(maxsize=1024)
def _route(f: BatchFunction, plan: Plan, structure: PyTreeDef, kinds: Kinds) -> _Route | None:
    rows = kinds[0][0][0]
    tables = [(s.inputs, s.layer) for s in plan.steps if isinstance(s.layer, Embedding)]
    is_plain = all(0 not in n and dtype.kind in "biuf" for n, dtype in kinds)
    is_checked = all(reads[0] in plan.inputs for reads, _ in tables)
    if not (is_plain and is_checked):
        return None
    arrays = [np.empty(*kind) for kind in kinds]
    given = jax.tree.unflatten(structure, arrays)
    has_more = isinstance(given, dict) and len(given) > len(plan.inputs)
    if has_more or getattr(given, "row_mask", None) is not None:
        return None
    try:
        features = feeding.features(plan, feeding.as_batch(given))
    except (TypeError, ValueError):
        return None
    ranges, places = [], {id(array): place for place, array in enumerate(arrays)}
    for name, (array, _) in features.items():
        sizes = [table.size for reads, table in tables if reads == (name,)]
        if id(array) not in places:
            return None
        if sizes:
            ranges.append((places[id(array)], 0, min(sizes) - 1))
        elif array.dtype.kind in "iu" and array.dtype.itemsize == 8:  # JAX would wrap them round
            ranges.append((places[id(array)], -(2**31), 2**31 - 1))
    return _Route(_program(f, plan, structure), ranges, rows)


@functools.lru_cache(maxsize=32)
def _program(f: BatchFunction, plan: Plan, structure: PyTreeDef) -> jax.stages.Wrapped:
    def request(params: Params, state: State, *arrays: jax.Array) -> dict[str, jax.Array]:
        batch = feeding.as_batch(jax.tree.unflatten(structure, arrays))
        return f(
            plan, params, state, MultiDataSet(batch.features, feature_masks=batch.feature_masks)
        )

    return jax.jit(request)


def _rows_to_run(route: _Route, params: Params, state: State, kinds: Kinds, batch_size: int) -> int:
    if (rows := bucket(route.rows, batch_size)) == route.rows:
        return rows
    arrays = [np.broadcast_to(np.zeros((), dtype), (rows, *shape[1:])) for shape, dtype in kinds]
    traced = route.program.trace(params, state, *arrays)
    weights = {np.size(leaf) for leaf in tree_leaves((params, state))}
    return rows_to_pad_to(route.rows, rows, largest_array(traced.jaxpr.jaxpr, weights) / rows)
