"""generate: continues a batch of prompts in one compiled loop."""

import dataclasses
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdl._util.options import check_counts
from jaxdl._util.text import listing
from jaxdl._util.warning import warn
from jaxdl.data.batching import round_up
from jaxdl.data.dataset import MultiDataSet
from jaxdl.inference.programs import BoundProgram
from jaxdl.inference.sampling import sample
from jaxdl.layers.base import Carry, Params, State
from jaxdl.layers.embedding import Embedding
from jaxdl.network import carry as carrying
from jaxdl.network import feeding, shapes
from jaxdl.network.graph import Graph
from jaxdl.network.plan import Plan
from jaxdl.network.value_checks import check_values
from jaxdl.parallel.partitioning import BATCH_AXIS, Partitioning

_SHORTEST = 16  # lengths are rounded up to a power of two, from this one


def generate(
    net: Graph,
    params: Params,
    state: State,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | Collection[int] | None = None,
    seed: int = 0,
) -> list[list[int]]:
    """The ids that follow each prompt, for a network from ids to the next id's logits.

    A row's ids depend on its prompt, its place in the batch and the seed, and not on the other
    rows. Params that lie on a mesh are used where they are.

    Args:
      prompts: lists of ids, of any lengths.
      temperature: divides the logits; 0 always takes the likeliest id.
      top_k: draw from only this many of the likeliest ids.
      top_p: then from only the fewest of the likeliest whose probabilities add up to this.
      stop: an id, or several. A row ends with the first of them that it produces.

    Returns:
      For each prompt, at most `max_new_tokens` ids. The network maps ids of (batch, time) to logits
      of (batch, time, vocabulary).

    Example:
      >>> import jax, numpy as np
      >>> import jaxdl, jaxdl.layers as L
      >>> net = jaxdl.Sequential([L.Embedding(5, 4), L.Output(5, loss="cross_entropy")])
      >>> params, state = net.init(jax.random.key(0), np.zeros((1, 3), int))
      >>> new = jaxdl.generate(net, params, state, [[1, 2], [3]], max_new_tokens=4)
      >>> [len(ids) for ids in new]
      [4, 4]
    """
    _check_options(max_new_tokens, temperature, top_k, top_p, seed)
    given = [_as_ids(prompt, f"Prompt {n}") for n, prompt in enumerate(prompts)]
    stops = _as_ids([] if stop is None else _listed(stop), "stop")
    if len(net.inputs) != 1 or len(net.outputs) != 1:
        raise ValueError(
            f"generate needs a network with one input and one output, but this reads "
            f"{listing(net.inputs)} and gives {listing(net.outputs)}. Cut away other outputs, "
            "or decode with step()."
        )
    if empty := [n for n, prompt in enumerate(given) if not len(prompt)]:
        raise ValueError(f"Prompt {empty[0]} is empty. Start it with the id that begins a text.")
    if not given or not max_new_tokens:
        return [[] for _ in given]

    split = Partitioning.of(params)
    rows = round_up(len(given), split.mesh.shape[BATCH_AXIS] if split else 1)
    ids, mask = _padded_on_the_left(given, rows)
    check_values(net.plan, MultiDataSet(ids, feature_masks=mask), labels=False)
    longest = max(map(len, given))
    slots = _slots(net.plan, rows, longest, max_new_tokens, stops)
    settings: dict[str, np.ndarray | np.number] = {
        "count": np.int32(max_new_tokens),
        "seed": np.uint32(seed),
        "stop": stops.astype(np.int32),
        "temperature": np.float32(temperature),
        "top_p": np.float32(top_p or 1),
    }
    # As arrays, one for each row, they need no new compilation when they change.
    arrays = {name: np.broadcast_to(a, (rows, *np.shape(a))) for name, a in settings.items()}
    arrays |= {"ids": ids.astype(np.int32), "mask": mask}
    loop = _Loop(
        slots,
        _bucket(max_new_tokens),
        greedy=not arrays["temperature"].any(),
        top_k=top_k and int(top_k),
        nucleus=top_p is not None and top_p < 1,
    )
    program = BoundProgram(loop, net.plan, split, False, params, state)
    new, lengths, broken = jax.device_get(program(MultiDataSet(arrays)))
    if broken.any():
        row = broken.argmax()
        raise FloatingPointError(
            f"The logits for new id {lengths[row] - 1} of prompt {row} are not finite. Check the "
            "params, and that the network can read every id that it can produce."
        )
    return [new[row, : lengths[row]].tolist() for row in range(len(given))]


def _check_options(
    count: object, temperature: float, top_k: object, top_p: float | None, seed: object
) -> None:
    check_counts(top_k=top_k)
    for name, value in (("max_new_tokens", count), ("seed", seed)):
        if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**32:
            raise ValueError(f"{name} must be an int from 0 to 2**32 - 1, got {value!r}.")
    if not 0 <= temperature < np.inf:
        raise ValueError(f"temperature must be finite and not negative, got {temperature!r}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p!r}.")


def _listed(stop: int | Collection[int]) -> list[object]:
    return (
        list(stop)
        if isinstance(stop, set | frozenset)
        else list(np.atleast_1d(np.asanyarray(stop)))
    )


def _as_ids(values: object, what: str) -> np.ndarray:
    ids = np.asarray(values)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"{what} must be a list of integer ids, got {values!r}. Tokenise text first, and give "
            "one prompt as [ids]."
        )
    return ids.astype(np.int64)


def _bucket(length: int) -> int:
    return max(_SHORTEST, 1 << (int(length) - 1).bit_length())


def _padded_on_the_left(prompts: list[np.ndarray], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """All end in the last column, which is decoded first. The others make up a `_bucket`."""
    ids = np.zeros((rows, _bucket(max(map(len, prompts))) + 1), np.int64)
    mask = np.zeros(ids.shape, bool)
    for row, prompt in enumerate(prompts):
        ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, True
    return ids, mask


def _one_step(rows: int) -> MultiDataSet:
    return MultiDataSet(jax.ShapeDtypeStruct((rows, 1), jnp.int32))


def _slots(plan: Plan, rows: int, longest: int, count: int, stops: np.ndarray) -> int:
    """The size of the caches, once the network is known to suit."""
    shape = shapes.infer(plan, _one_step(rows)).values[next(iter(plan.outputs.values()))].y.shape
    if len(shape) != 3:
        raise ValueError(
            f"generate needs logits of (batch, time, ids), but ids of {(rows, 1)} gave {shape}."
        )
    if (wrong := stops[(stops < 0) | (stops >= shape[2])]).size:
        raise ValueError(f"stop holds {wrong[0]}, but this network gives ids 0 to {shape[2] - 1}.")
    for step in plan.steps:
        reads_ids = step.inputs[0] in plan.inputs
        if isinstance(step.layer, Embedding) and reads_ids and 2 * shape[2] < step.layer.size:
            warn(
                f"generate takes the network's {shape[2]} outputs for the next id's logits, but "
                f"{step.path!r} knows {step.layer.size} ids. If they are hidden states or classes, "
                "the ids mean nothing: use a model with a language head."
            )
    slots = _bucket(longest) + _bucket(count)
    limit, path = carrying.pieces(plan, _one_step(rows)).position_limit or (slots, "")
    if longest + count - 1 > limit:  # the last new id is never read
        raise ValueError(
            f"The PositionEmbedding {path!r} has max_length={limit}, too few for a prompt of "
            f"{longest} ids and max_new_tokens={count}. Together they may be {limit + 1}."
        )
    return min(slots, limit)


class _Progress(NamedTuple):
    step: jax.Array
    carry: Carry
    last: jax.Array  # each row's id that the network has yet to read
    new: jax.Array
    lengths: jax.Array
    active: jax.Array
    broken: jax.Array


@dataclasses.dataclass(frozen=True)
class _Loop:
    """The compiled program; its fields are what it is compiled for."""

    slots: int
    most: int
    greedy: bool
    top_k: int | None
    nucleus: bool

    def __call__(
        self, plan: Plan, params: Params, state: State, batch: MultiDataSet
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        given: dict[str, jax.Array] = batch.features
        ids, mask, rows = given["ids"], given["mask"], len(batch)
        found = carrying.pieces(plan, _one_step(rows))
        carry = found.start(self.slots, feeding.float_dtype(params, {}))
        # Only the carry is used, so XLA drops the head and whatever else follows the last cache.
        prompts = MultiDataSet(ids[:, :-1], feature_masks=mask[:, :-1])
        carry = carrying.forward(plan, params, state, carry, prompts)[1]

        def advance(now: _Progress) -> _Progress:
            piece = MultiDataSet(now.last[:, None])
            run, carry = carrying.forward(plan, params, state, now.carry, piece)
            logits = run.values[next(iter(plan.outputs.values()))].y[:, 0]
            chosen = self._choose(logits, given, now.step)
            # Only the largest need be finite, since -inf rules an id out. argmax prefers NaN.
            top = jnp.take_along_axis(logits, logits.argmax(1, keepdims=True), axis=1)[:, 0]
            broken = now.active & ~jnp.isfinite(top)
            stopped = (chosen[:, None] == given["stop"]).any(1)
            return _Progress(
                now.step + 1,
                carry,
                chosen,
                now.new.at[:, now.step].set(chosen),
                now.lengths + now.active,
                now.active & ~stopped & ~broken & (now.step + 1 < given["count"]),
                now.broken | broken,
            )

        new, lengths = jnp.zeros((rows, self.most), jnp.int32), jnp.zeros(rows, jnp.int32)
        start = _Progress(
            jnp.int32(0), carry, ids[:, -1], new, lengths, mask[:, -1], jnp.zeros(rows, bool)
        )
        end = lax.while_loop(lambda now: now.active.any(), advance, start)
        return end.new, end.lengths, end.broken

    def _choose(self, logits: jax.Array, given: dict[str, jax.Array], step: jax.Array) -> jax.Array:
        if self.greedy:
            return logits.argmax(1).astype(jnp.int32)

        def draw(
            row: jax.Array,
            logits: jax.Array,
            seed: jax.Array,
            temperature: jax.Array,
            top_p: jax.Array,
        ) -> jax.Array:
            key = jax.random.key(seed, impl="threefry2x32")
            key = jax.random.fold_in(jax.random.fold_in(key, row), step)
            return sample(key, logits, temperature, self.top_k, top_p if self.nucleus else None)

        settings = (given[name] for name in ("seed", "temperature", "top_p"))
        return jax.vmap(draw)(jnp.arange(len(logits)), logits, *settings)
