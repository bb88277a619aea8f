"""Traces users' code, to see what it does with padding and with narrow integers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdl._util.jaxprs import dtype_of
from jaxdl._util.types import Array, Mask, PyTree
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import KEEP, Context, Result
from jaxdl.losses import BLIND_TO_MASKS
from jaxdl.network import mixing, overflow
from jaxdl.network.mixing import Facts, Place

Apply = Callable[[Context, Sequence[jax.Array]], Result]

_ROWS = (
    "mixes rows, by {}, and so sees the padding that fills up a batch. Treat each row on its own{}."
)
_STEPS = "mixes time steps, by {}, and so sees the masked ones: padding changes its result. {}."
_WRAPS = (
    "computes {}, so other values overflow or wrap round. Cast first, as in x.astype('float32')."
)
_LAYER_FIXES = (
    ", give a Flax BatchNorm an array whose first axis is the rows and last the features, or write "
    "a Layer that reads ctx.mask",
    "Use a built-in layer, such as SelfAttention, GlobalAvgPool or LastTimeStep, or write a Layer "
    "that reads ctx.masks",
)
_LOSS_FIXES = (
    ", or train with a loss_fn= that reads batch.row_mask",
    "Return a loss for each step or pixel, which jaxdl masks. For Dice with cross-entropy, use "
    "losses.Dice(cross_entropy=1.0)",
)


@dataclasses.dataclass(frozen=True)
class Inspection:
    """What a trace of a user's layer showed.

    Attributes:
      cautions: what to warn of, each to follow the layer's name.
      other_time: the inputs whose time steps are not those of the output, like attention's memory.
      stepwise: whether no masked step has any effect on an unmasked one.
      replay: applies the layer from the trace, which spares running its Python again.
    """

    cautions: tuple[str, ...] = ()
    other_time: frozenset[int] = frozenset()
    stepwise: bool = False
    replay: Apply | None = None


def inspect_layer(apply: Apply, ctx: Context, xs: Sequence[jax.Array]) -> Inspection:
    masks = (*ctx.masks, ctx.row_mask)
    if all(mask is None for mask in masks) and not any(overflow.can_wrap(x.dtype) for x in xs):
        return Inspection()
    kept: list[bool] = []

    def flat(xs: Sequence[jax.Array], masks: Sequence[jax.Array | None]) -> PyTree:
        result = apply(dataclasses.replace(ctx, masks=tuple(masks[:-1]), row_mask=masks[-1]), xs)
        if not isinstance(result, Result) or not hasattr(result.y, "shape"):
            raise TypeError
        kept.append(result.mask is KEEP)
        return result.y, result.state, result.loss, None if kept[0] else result.mask

    if not (traced := _trace(flat, xs, masks)):
        return Inspection()
    closed, structure = traced

    def replay(ctx: Context, xs: Sequence[jax.Array]) -> Result:
        leaves = core.jaxpr_as_fun(closed)(*jax.tree.leaves((xs, ctx.masks, ctx.row_mask)))
        y, state, loss, mask = jax.tree.unflatten(structure, leaves)
        return Result(y, state=state, loss=loss, mask=KEEP if kept[0] else mask)

    # A derivative rule may close over values of this trace, which a replay would have lost.
    has_rules = any(_count(closed.jaxpr, rule) for rule in ("custom_jvp_call", "custom_vjp_call"))
    cached = None if has_rules else replay
    by_row, by_step = _follow(closed.jaxpr, xs, ctx.masks, masks, zero_rows=False)
    ranges = [overflow.Range(from_input=True)] * len(xs)
    cautions = tuple(_cautions(closed.jaxpr, by_row, by_step, masks, ranges, _LAYER_FIXES))
    # A sum of booleans traces as `or`, and only a trace with numbers tells the two apart.
    if any(x.dtype == bool for x in xs) and (ors := _count(closed.jaxpr, "or")):
        numbers = [jax.ShapeDtypeStruct(x.shape, "uint8") if x.dtype == bool else x for x in xs]
        if (again := _trace(flat, numbers, masks)) and _count(again[0].jaxpr, "or") < ors:
            cautions += (_WRAPS.format("'add' in bool, which holds only 0 to 1"),)
    if not by_step:
        return Inspection(cautions, replay=cached)
    y = by_step[0]
    in_time = {place.source for place in y.places if place.axis == 1}
    other_time = y.sources - in_time if in_time and not y.lost else frozenset()
    in_place = all((place.axis, place.stride) == (1, 1) for place in y.places)
    stepwise = kept[0] and in_place and not mixing.merge(by_step).mixed and not closed.effects
    return Inspection(cautions, other_time, stepwise, cached)


def inspect_loss(
    loss: Callable[..., jax.Array], outputs: jax.Array, labels: jax.Array, masks: Sequence[Mask]
) -> list[str]:
    """What to warn of in a user's loss. `masks` are those of its entries and of the rows."""
    if all(mask is None for mask in masks) and not overflow.can_wrap(labels.dtype):
        return []
    if not (traced := _trace(lambda *args: loss(*args), outputs, labels)):
        return []
    jaxpr, real = traced[0].jaxpr, masks[0]
    if real is not None and real.ndim > 2:  # an image's rows of pixels are followed as steps are
        real = real.all(tuple(range(2, real.ndim)))
        masks = [real, *masks[1:]]
    own = [real, real if real is not None and labels.shape[: real.ndim] == real.shape else None]
    found = _follow(jaxpr, (outputs, labels), own, masks, zero_rows=True)
    if found[1] and any(BLIND_TO_MASKS in str(e.source_info.name_stack) for e in jaxpr.eqns):
        found[1].append(Facts(leak="Dice's sums"))
    # Narrow labels are mostly 0 and 1, for which `1 - labels` is right and `2 * labels - 1` is not.
    ranges = [overflow.Range(), overflow.Range((0, 1), from_input=True)]
    return list(_cautions(jaxpr, *found, masks, ranges, _LOSS_FIXES))


def inspect_augment(augment: Callable[..., object], batch: MultiDataSet) -> list[str]:
    """What to warn of in a user's `augment`, given the shapes of a batch."""
    features = jax.tree.leaves(batch.features)
    if not any(overflow.can_wrap(x.dtype) for x in features):
        return []
    if not (traced := _trace(lambda rows: augment(jax.random.key(0), rows), batch)):
        return []
    ranges = [
        overflow.Range(from_input=path[0].name == "features")
        for path, _ in jax.tree.leaves_with_path(batch)
    ]
    return list(_wrapping(traced[0].jaxpr, ranges))


def _trace(
    function: Callable[..., object], *args: object
) -> tuple[core.ClosedJaxpr, jax.tree_util.PyTreeDef] | None:
    # Code may need concrete values; and a real fault comes up again in the real call.
    with contextlib.suppress(Exception):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        return closed, jax.tree.structure(shapes)
    return None


def _follow(
    jaxpr: core.Jaxpr,
    xs: Sequence[jax.Array],
    own: Sequence[Mask],
    masks: Sequence[Mask],
    zero_rows: bool,
) -> tuple[list[Facts], list[Facts]]:
    """The outputs' facts along the rows and along time; none for an axis that has no mask.

    The jaxpr takes `xs`, each with its `own` mask applied, and then perhaps `masks`.
    """
    ranks = [mask.ndim for mask in masks if mask is not None]
    timed = [mask is not None and mask.ndim == 2 for mask in own]

    def along(axis: int, inputs: list[Facts]) -> list[Facts]:
        given = [*inputs, *(Facts(masked=rank == axis + 1) for rank in ranks)]
        return mixing.follow(jaxpr, given[: len(jaxpr.invars)], time=axis == 1)

    def start(n: int, axis: int, padded: bool, zero: bool) -> Facts:
        place = Place(n, axis, xs[n].shape[axis], padded=padded, zero=zero)
        return Facts(frozenset([place]), frozenset([n]))

    def in_time(n: int) -> Facts:
        x = xs[n]
        like_mask = x.ndim == 2 and any(m is not None and m.shape == x.shape for m in own)
        sequence = timed[n] or x.ndim > 2 or (x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.integer))
        facts = (
            start(n, 1, timed[n], timed[n]) if sequence and x.shape[1] not in (0, 1) else Facts()
        )
        # A mask may be passed in as an input.
        return dataclasses.replace(facts, masked=x.dtype == bool or (n > 0 and like_mask))

    by_row = 1 in ranks and xs[0].shape[0] not in (0, 1)
    return (
        along(0, [start(n, 0, True, zero_rows) for n in range(len(xs))]) if by_row else [],
        along(1, [in_time(n) for n in range(len(xs))]) if any(timed) else [],
    )


def _cautions(
    jaxpr: core.Jaxpr,
    by_row: list[Facts],
    by_step: list[Facts],
    masks: Sequence[Mask],
    ranges: list[overflow.Range],
    fixes: tuple[str, str],
) -> Iterator[str]:
    for rank, facts, text, fix in zip(
        (1, 2), (by_row, by_step), (_ROWS, _STEPS), fixes, strict=True
    ):
        leak = mixing.merge(facts).leak
        if leak and any(_may_hide(m) for m in masks if m is not None and m.ndim == rank):
            yield text.format(leak, fix)
    yield from _wrapping(jaxpr, ranges)


def _wrapping(jaxpr: core.Jaxpr, ranges: list[overflow.Range]) -> Iterator[str]:
    if any(overflow.can_wrap(dtype_of(var)) for var in jaxpr.invars[: len(ranges)]):
        given = ranges + [overflow.Range()] * (len(jaxpr.invars) - len(ranges))
        if wrapped := next((r.wrapped for r in overflow.follow(jaxpr, given) if r.wrapped), None):
            yield _WRAPS.format(wrapped)


def _count(jaxpr: core.Jaxpr, primitive: str) -> int:
    own = sum(eqn.primitive.name == primitive for eqn in jaxpr.eqns)
    return own + sum(_count(inner, primitive) for inner in core.subjaxprs(jaxpr))


def _may_hide(mask: Array) -> bool:
    return isinstance(mask, jax.core.Tracer) or not jax.device_get(mask).all()
