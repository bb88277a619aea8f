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
# A batch whose arrays are all this small takes less time than its call, so several share one.
_SMALL_BATCH_BYTES = 256 << 10
_BATCHES_PER_CALL = 16


@dataclasses.dataclass
class _Route:
    program: jax.stages.Wrapped
    ranges: list[Range]
    rows_per_call: int | None = None


def answer(
    f: BatchFunction, plan: Plan, params: Params, state: State, inputs: object, batch_size: int
) -> dict[str, np.ndarray] | None:
    """`f` of NumPy's arrays. None for anything unusual, which is left to the general path."""
    if type(inputs) is np.ndarray:
        arrays, structure = [inputs], _ONE_ARRAY
        kinds: Kinds = ((inputs.shape, inputs.dtype),)
    elif type(inputs) in (dict, MultiDataSet) or _lists_inputs(plan, inputs):
        arrays, structure = tree_flatten(inputs)
        if {type(array) for array in arrays} != {np.ndarray}:
            return None
        kinds = tuple([(array.shape, array.dtype) for array in arrays])
    else:
        return None
    if type(batch_size) is not int or _on_mesh(params):
        return None
    if (route := _route(f, plan, structure, kinds, batch_size)) is None:
        return None
    for place, least, greatest in route.ranges:
        if not least <= arrays[place].min() <= arrays[place].max() <= greatest:
            return None
    if route.rows_per_call is None:
        try:
            route.rows_per_call = _rows_per_call(route.program, params, state, kinds, batch_size)
        except (TypeError, ValueError):  # whose message has the padded shapes
            return None
    rows, size = len(arrays[0]), route.rows_per_call
    if rows > size:
        joined = _in_batches(route.program, size, params, state, arrays)
        return {name: joined[name] for name in plan.outputs}
    if size > rows:  # built-in layers treat each row alone, so no mask is needed
        padded = np.minimum(np.arange(size), rows - 1)
        arrays = [array[padded] for array in arrays]
    outputs = route.program(params, state, *arrays)
    return {name: np.array(outputs[name])[:rows] for name in plan.outputs}


def _in_batches(
    program: jax.stages.Wrapped, size: int, params: Params, state: State, arrays: list[np.ndarray]
) -> dict[str, np.ndarray]:
    """The last batch overlaps the one before it, and so needs no padding."""
    rows, joined = len(arrays[0]), {}
    waiting: collections.deque[tuple[slice, dict[str, jax.Array]]] = collections.deque()
    for start in range(0, rows, size):
        end = min(start + size, rows)
        part = slice(end - size, end)
        waiting.append((part, program(params, state, *[array[part] for array in arrays])))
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
def _route(
    f: BatchFunction, plan: Plan, structure: PyTreeDef, kinds: Kinds, batch_size: int
) -> _Route | None:
    lengths = {shape[:1] for shape, _ in kinds}
    if batch_size < 1 or len(lengths) > 1 or () in lengths or has_user_code(plan):
        return None
    tables = [(s.inputs, s.layer) for s in plan.steps if isinstance(s.layer, Embedding)]
    is_plain = all(0 not in n and dtype.kind in "biuf" for n, dtype in kinds)
    is_checked = all(reads[0] in plan.inputs for reads, _ in tables)
    if not (is_plain and is_checked):
        return None
    arrays = _blanks(kinds, min(kinds[0][0][0], batch_size))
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
    return _Route(_program(f, plan, structure), ranges)


@functools.lru_cache(maxsize=32)
def _program(f: BatchFunction, plan: Plan, structure: PyTreeDef) -> jax.stages.Wrapped:
    def request(params: Params, state: State, *arrays: jax.Array) -> dict[str, jax.Array]:
        batch = feeding.as_batch(jax.tree.unflatten(structure, arrays))
        return f(
            plan, params, state, MultiDataSet(batch.features, feature_masks=batch.feature_masks)
        )

    return jax.jit(request)


def _rows_per_call(
    program: jax.stages.Wrapped, params: Params, state: State, kinds: Kinds, batch_size: int
) -> int:
    rows = kinds[0][0][0]
    size = bucket(rows, batch_size)
    if size <= rows < size * _BATCHES_PER_CALL:
        return size
    traced = program.trace(params, state, *_blanks(kinds, size))
    weights = {np.size(leaf) for leaf in tree_leaves((params, state))}
    largest = largest_array(traced.jaxpr.jaxpr, weights)
    if rows < size:
        return rows_to_pad_to(rows, size, largest / size)
    return size * _BATCHES_PER_CALL if largest <= _SMALL_BATCH_BYTES else size


def _blanks(kinds: Kinds, rows: int) -> list[np.ndarray]:
    return [np.broadcast_to(np.zeros((), dtype), (rows, *shape[1:])) for shape, dtype in kinds]
