"""Multi-head attention of a sequence to itself and to another."""

import dataclasses
import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl import kernels
from jaxdl._util import masking
from jaxdl._util.types import Shaped
from jaxdl.layers import caches
from jaxdl.layers.base import Carry, Context, Params, Result, State
from jaxdl.layers.checks import check_sizes, refuse_where, store_tuples
from jaxdl.layers.sequences import expect_sequence, positions, real_steps, time_mask
from jaxdl.layers.weighted import Weighted, affine

_MAPS = ("query", "key", "value", "out")


@dataclasses.dataclass(frozen=True)
class _Attention(Weighted):
    heads: int
    _: dataclasses.KW_ONLY
    head_size: int | None = None
    units: int | None = None
    kv_heads: int | None = None
    scale: float | None = None
    dropout: float = 0.0
    use_bias: bool | Sequence[str] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = ("head_size", "units", "kv_heads", "window")
        check_sizes(self, "heads", *(n for n in sizes if getattr(self, n, None) is not None))
        kind = type(self).__name__
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"{kind}: kv_heads={self.kv_heads} must divide heads={self.heads}.")
        if not 0 <= self.dropout < 1:
            raise ValueError(
                f"{kind}: dropout is the share dropped and must be in [0, 1), got {self.dropout}."
            )
        if isinstance(self.use_bias, Sequence):
            store_tuples(self, "use_bias")
            if not set(self.use_bias) <= set(_MAPS):
                raise ValueError(
                    f"{kind}: use_bias must be a bool or a list of some of {_MAPS}, got "
                    f"{self.use_bias!r}."
                )
        if self.scale is not None and not (_is_number(self.scale) and math.isfinite(self.scale)):
            raise ValueError(f"{kind}: scale must be a finite number, got {self.scale!r}.")

    def _size(self, x: Shaped) -> int:
        features = expect_sequence(x)
        if self.head_size is None and features % self.heads:
            raise ValueError(
                f"{self.heads} heads do not divide its {features} features. Set head_size=."
            )
        return self.head_size or features // self.heads

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        size, features = self._size(xs[0]), xs[0].shape[-1]
        shared = (expect_sequence(xs[-1]), (self.kv_heads or self.heads) * size)
        shapes = {
            "query": (features, self.heads * size),
            "key": shared,
            "value": shared,
            "out": (self.heads * size, self.units or features),
        }
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        biased = self.use_bias if isinstance(self.use_bias, Sequence) else _MAPS * self.use_bias
        return {n: self.new_affine(keys[n], shapes[n], n in biased) for n in shapes}, {}

    def _attend(
        self,
        ctx: Context,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        *,
        mask: jax.Array | None,
        causal: bool = False,
        window: int | None = None,
    ) -> jax.Array:
        dropout = self.dropout if ctx.train else 0.0
        keys = ctx.row_keys() if dropout else None
        return kernels.attention(
            q,
            k,
            v,
            mask=mask,
            causal=causal,
            window=window,
            scale=self.scale,
            dropout=dropout,
            keys=keys,
            forward_mode=ctx.forward_mode,
        )


@dataclasses.dataclass(frozen=True)
class SelfAttention(_Attention):
    """Scaled dot-product attention of a sequence to its own unmasked steps.

    (batch, time, features) -> (batch, time, units), by `softmax(scale * q @ k.T) @ v` in each head.

    The parameters are the dense maps `query`, `key`, `value` and `out`. Windows and rotary
    positions count only unmasked steps.

    Attributes:
      heads: the number of heads.
      head_size: the features of each head; by default the input's, divided among the heads.
      units: the output's features; by default the input's.
      kv_heads: fewer heads for the keys and values, each shared by consecutive query heads.
      scale: multiplies the scores; by default `1 / sqrt(head_size)`.
      dropout: the share of the attention weights that training drops.
      use_bias: whether the maps have biases, or the names of those that do.
      causal: let a step attend only to itself and to earlier steps.
      window: let it attend only to steps fewer than this many away, itself included.
      rope: rotary positions. Features `i` and `i + n` of each query and key turn by
        `position * frequency[i]`. Give the `n` frequencies, or a base such as 10_000 for
        `base ** (-i / n)` with `n = head_size / 2`.

    Example:
      >>> from jaxdl import Sequential
      >>> net = Sequential([SelfAttention(4, causal=True, rope=10_000)])
      >>> net.summary(np.zeros((2, 10, 32))).nodes[-1].shape
      (2, 10, 32)
    """

    _: dataclasses.KW_ONLY
    causal: bool = False
    window: int | None = None
    rope: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope is None or (_is_number(self.rope) and 0 < self.rope < math.inf):  # type: ignore[operator]
            return
        given = np.asarray(self.rope)
        if given.ndim != 1 or given.dtype.kind not in "fi" or not np.isfinite(given).all():
            raise ValueError(
                "SelfAttention: rope must be a positive base, such as 10_000, or a list of "
                f"frequencies, got {self.rope!r}."
            )
        object.__setattr__(self, "rope", tuple(map(float, given)))

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        self._frequencies(self._size(xs[0]))
        return super().init(key, *xs)

    def _frequencies(self, size: int) -> np.ndarray | None:
        if self.rope is None:
            return None
        if not isinstance(self.rope, Sequence):
            if size % 2:
                raise ValueError(f"rope turns pairs of features, but a head has {size}.")
            return float(self.rope) ** (-np.arange(0, size, 2) / size)
        if not 0 < len(self.rope) <= size // 2:
            raise ValueError(
                f"a head of {size} takes 1 to {size // 2} frequencies, but rope has "
                f"{len(self.rope)}."
            )
        return np.array(self.rope)

    def init_carry(self, max_length: int | None, *xs: jax.ShapeDtypeStruct) -> Carry:
        if not self.causal:
            raise ValueError("it cannot be stepped: it attends to later steps. Set causal=True.")
        (x,), bounds = xs, [n for n in (self.window, max_length) if n is not None]
        if not bounds:
            raise ValueError("its cache needs a size. Pass max_length=, the most steps of a row.")
        heads = self.kv_heads or self.heads
        return caches.empty(x.shape[0], heads, min(bounds), self._size(x), x.dtype)

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x = ctx.cast(xs[0])
        real = time_mask(ctx.masks[0], x)
        x, size = masking.fill(x, real), self._size(x)
        # The kernel's window counts masked steps too, so the real ones are moved to the front.
        order = None
        if self.window is not None and real is not None:
            order = jnp.argsort(~real, axis=1, stable=True)
            x, real = _reordered(x, order), _reordered(real, order)
        q, k, v = (_split(params[name], x, size) for name in ("query", "key", "value"))
        places, cache = positions(real, x), ctx.carry
        if cache is not None:
            places += cache["length"][:, None]
        if (frequencies := self._frequencies(size)) is not None:
            q, k = _rotated(places, frequencies, q, k)
        if cache is None:
            mixed = self._attend(ctx, q, k, v, mask=real, causal=self.causal, window=self.window)
        else:
            mixed, cache = self._attend_with_cache(
                ctx, cache, (q, k, v), places, real_steps(real, x)
            )
        y = masking.fill(_joined(params["out"], mixed), real)
        y = y if order is None else _reordered(y, jnp.argsort(order, axis=1))
        return Result(y, carry=cache)

    def _attend_with_cache(
        self,
        ctx: Context,
        cache: Carry,
        projected: tuple[jax.Array, jax.Array, jax.Array],
        places: jax.Array,
        real: jax.Array,
    ) -> tuple[jax.Array, Carry]:
        (q, k, v), slots = projected, caches.slots(cache)
        after = caches.extended(cache, k, v, places, real)
        if q.shape[1] == 1 and not ctx.train:
            known = jnp.arange(slots)[None] < after["length"][:, None]
            mixed = caches.attend(q, after, known, self.scale)
        else:
            k, v, known = caches.before(cache, k, v, real)
            mixed = self._attend(ctx, q, k, v, mask=known, causal=True, window=self.window)
        if slots != self.window:
            problem = f"overruns its cache of {slots} steps. Give init_carry a larger max_length."
            if ctx.masks[0] is None and q.shape[1] > slots:  # known even under `jit`
                raise ValueError(f"the piece {problem}")
            mixed = refuse_where(real & (places >= slots), mixed, problem)
        return mixed, after


@dataclasses.dataclass(frozen=True)
class CrossAttention(_Attention):
    """Attention of a sequence `x` to the unmasked steps of a second input, the memory.

    The two may differ in length and in features; the output has the mask of `x`. The parameters
    and the options are as for `SelfAttention`.

    (batch, time, features), (batch, memory steps, memory features) -> (batch, time, units).
    """

    arity = (2, 2)
    whole_inputs = (1,)

    def init_carry(self, max_length: int | None, *xs: jax.ShapeDtypeStruct) -> Carry:
        """The memory's keys and values, so that only the first piece needs to bring it."""
        x, memory = xs
        rows, steps = memory.shape[:2]
        cache = caches.empty(rows, self.kv_heads or self.heads, steps, self._size(x), x.dtype)
        del cache["length"]
        return {**cache, "mask": jnp.zeros((rows, steps), bool), "filled": jnp.zeros(rows, bool)}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x, cache = ctx.cast(xs[0]), ctx.carry
        real, size = time_mask(ctx.masks[0], x), self._size(x)
        q = _split(params["query"], masking.fill(x, real), size)
        if cache is None or len(xs) == 2:
            known = time_mask(ctx.masks[1], xs[1])
            memory = masking.fill(ctx.cast(xs[1]), known)
            k, v = (_split(params[name], memory, size) for name in ("key", "value"))
            mixed = self._attend(ctx, q, k, v, mask=known)
            if cache is not None:
                cache = {"key": k.swapaxes(1, 2), "value": v.swapaxes(1, 2)}
                cache |= {"mask": real_steps(known, memory), "filled": jnp.ones(len(x), bool)}
        else:
            if x.shape[1] == 1:
                mixed = caches.attend(q, cache, cache["mask"], self.scale)
            else:
                k, v = (ctx.cast(cache[name]).swapaxes(1, 2) for name in ("key", "value"))
                mixed = self._attend(ctx, q, k, v, mask=cache["mask"])
            problem = "has no memory yet. Pass all the inputs with the first piece."
            mixed = refuse_where(~cache["filled"], mixed, problem)
        y = masking.fill(_joined(params["out"], mixed), real)
        return Result(y, mask=ctx.masks[0], carry=cache)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _split(params: Params, x: jax.Array, size: int) -> jax.Array:
    """A dense map of `x`, as (batch, time, heads, size)."""
    y = affine(params, x)
    return y.reshape(*y.shape[:2], y.shape[2] // size, size)


def _joined(params: Params, mixed: jax.Array) -> jax.Array:
    return affine(params, mixed.reshape(*mixed.shape[:2], math.prod(mixed.shape[2:])))


def _reordered(x: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, masking.along(order, x.ndim), axis=1)


def _rotated(places: jax.Array, frequencies: np.ndarray, *xs: jax.Array) -> list[jax.Array]:
    wide, n = jnp.promote_types(xs[0].dtype, jnp.float32), len(frequencies)
    angles = masking.along(places, 4).astype(wide) * frequencies.astype(wide)[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(x: jax.Array) -> jax.Array:
        a, b, rest = jnp.split(x.astype(wide), [n, 2 * n], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1).astype(x.dtype)

    return [rotate(x) for x in xs]
