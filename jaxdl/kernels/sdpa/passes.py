"""The attention kernel: its checks, its choice of algorithm, and its backward pass."""

import functools
import math
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdl._util.arrays import is_key
from jaxdl._util.meshes import vary_like
from jaxdl._util.options import check_counts
from jaxdl._util.types import PyTree
from jaxdl.kernels import operands
from jaxdl.kernels.inspection import program
from jaxdl.kernels.sdpa import blocked, cudnn, pattern, splitting, whole
from jaxdl.kernels.sdpa.pattern import Arrays, Operands, Options

# For the backward pass: the operands, the output, and what the algorithm adds.
Kept = tuple[Operands, jax.Array, Arrays | jax.Array | Callable[..., Arrays]]


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    keys: jax.Array | None = None,
    forward_mode: bool = False,
) -> jax.Array:
    """softmax(scale * q @ k.T) @ v for each head, in memory that is linear in the length.

    A query with nothing to attend to gives zeros. With unequal lengths, `causal` and `window`
    align the last query with the last key.

    Args:
      q: queries, (batch, queries, heads, size).
      k: keys, (batch, keys, key heads, size). Consecutive query heads share a key head.
      v: values, (batch, keys, key heads, any size).
      mask: true for what may be attended to: (batch, keys) for padding, or 4 axes that broadcast
        to (batch, heads, queries, keys). Keys that it hides from all queries may hold anything.
      causal: a query sees no later key.
      window: a query sees only keys fewer than this many steps away, its own included.
      scale: by default 1 / sqrt(size).
      dropout: the share of the weights to drop.
      keys: for dropout, a random key for each row of the batch.
      forward_mode: use the plain formula and JAX's own derivative rules, which allow `jax.jvp`.

    Returns:
      (batch, queries, heads, size of the values).

    Example:
      >>> q = k = np.zeros((1, 3, 1, 2), "float32")  # equal scores, so each output is a mean
      >>> v = np.array([0, 2, 4], "float32").reshape(1, 3, 1, 1)
      >>> np.asarray(attention(q, k, v, causal=True)).round(3).ravel().tolist()
      [0.0, 1.0, 2.0]
    """
    q, k, v = operands.as_floats(q, k, v)
    _check_shapes(q, k, v)
    check_counts(window=window)
    if scale is None:
        scale = 1 / math.sqrt(q.shape[3])
    elif not isinstance(scale, numbers.Real):  # an array, which may be learnt
        q, scale = (q * scale).astype(q.dtype), 1.0
    options = Options(bool(causal), window and int(window), float(scale), float(dropout))
    x = Operands(q, k, v, _as_mask(mask, q, k), _seeds(dropout, keys, q))
    if forward_mode or 0 in (*q.shape, *k.shape):
        algorithm = "plain"
    elif cudnn.applies(options, x):
        algorithm = "cudnn"
    else:
        algorithm = "whole" if whole.suits(x) else "blocked"
    if (split := splitting.of(x)) is not None:
        return splitting.on_each_device(_attend, (algorithm, options), split, x)
    return _attend((algorithm, options), x)


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    got = f"got q {q.shape}, k {k.shape} and v {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"attention: q, k and v must be (batch, time, heads, size), {got}.")
    if k.shape[:3] != v.shape[:3] or len(q) != len(k) or q.shape[3] != k.shape[3]:
        raise ValueError(
            "attention: q and k must agree in batch and size, and k and v in batch, time and "
            f"heads, {got}. The axes are (batch, time, heads, size)."
        )
    if 0 in (*q.shape[2:], *v.shape[2:]) or q.shape[2] % k.shape[2]:
        raise ValueError(
            f"attention: the {k.shape[2]} heads of k must divide the {q.shape[2]} of q, and no "
            f"heads or size may be 0, {got}. The axes are (batch, time, heads, size)."
        )


def _as_mask(mask: ArrayLike | None, q: jax.Array, k: jax.Array) -> jax.Array | None:
    """Booleans with 4 axes. Flax's masks are floats, 0 or 1."""
    if mask is None:
        return None
    mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    if (
        not isinstance(mask, jax.core.Tracer)
        and mask.dtype != bool
        and (np.asarray(mask) < 0).any()
    ):
        raise ValueError(
            "attention: mask is true for what may be attended to, and is not added to the scores, "
            "but it holds negative numbers. Pass mask == 0."
        )
    padding, full = k.shape[:2], (len(q), q.shape[2], q.shape[1], k.shape[1])
    if mask.shape == padding:
        mask = mask[:, None, None, :]
    if mask.ndim != 4 or any(n not in (1, m) for n, m in zip(mask.shape, full, strict=True)):
        raise ValueError(
            f"attention: mask must be (batch, keys) = {padding}, or have 4 axes that broadcast to "
            f"(batch, heads, queries, keys) = {full}, got {mask.shape}. For a mask of (queries, "
            "keys), pass mask[None, None]."
        )
    return jnp.asarray(mask, bool)


def _seeds(dropout: float, keys: jax.Array | None, q: jax.Array) -> jax.Array | None:
    if not 0 <= dropout < 1:
        raise ValueError(f"attention: dropout must be at least 0 and below 1, got {dropout}.")
    if not dropout:
        return None
    if keys is not None and not is_key(keys) and jnp.ndim(keys) == 2:  # from `PRNGKey`
        keys = jax.random.wrap_key_data(keys)
    if keys is None or not is_key(keys) or keys.shape != (len(q),):
        raise ValueError(
            f"attention: dropout needs a random key for each of the {len(q)} rows, got "
            f"{keys if keys is None else jax.typeof(keys)}. "
            f"Pass keys=jax.random.split(key, {len(q)})."
        )
    return pattern.head_seeds(keys, q.shape[2])


def _attend(static: tuple[str, Options], x: Operands) -> jax.Array:
    algorithm, options = static
    x = vary_like(x, *jax.tree.leaves(x))  # a custom_vjp's cotangents are typed like its operands
    if algorithm == "plain":
        return _forward(algorithm, options, x)[0]
    return _with_own_gradient(algorithm, options, x)


def _flops(x: Operands) -> int:
    """For one query and head, in the forward pass."""
    return 2 * x.k.shape[1] * (x.k.shape[3] + x.v.shape[3])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_own_gradient(algorithm: str, options: Options, x: Operands) -> jax.Array:
    run = _fused if algorithm == "cudnn" else _FORWARD[algorithm]
    return program(run, "attention", algorithm, _flops(x) / x.v.shape[3])(options, x)[0]


def _forward(algorithm: str, options: Options, x: Operands) -> tuple[jax.Array, Kept]:
    run = program(_FORWARD[algorithm], "attention", algorithm, _flops(x) / x.v.shape[3])
    out, kept = run(options, x)
    return out, (x, out, kept)


def _backward(algorithm: str, options: Options, kept: Kept, dout: jax.Array) -> tuple[Operands]:
    flops = 2 * _flops(kept[0]) / kept[0].q.shape[3]
    run = program(_BACKWARD[algorithm], "attention_backward", algorithm, flops)
    dq, dk, dv = run(options, *kept, dout)
    return (Operands(dq, dk, dv, None, None),)


_with_own_gradient.defvjp(_forward, _backward)


def _in_blocks(f: Callable[..., Arrays], options: Options, x: Operands, *kept: jax.Array) -> Arrays:
    """With the tile of the platform that it is compiled for."""
    tiles = blocked.cpu_tile(options, x), blocked.accelerator_tile(options, x)
    on_cpu, elsewhere = (functools.partial(f, options, tile) for tile in tiles)
    if tiles[0] == tiles[1]:
        return on_cpu(x, *kept)
    return lax.platform_dependent(x, *kept, cpu=on_cpu, default=elsewhere)


def _fused(options: Options, x: Operands) -> tuple[jax.Array]:
    """By cuDNN, unless it is compiled for another platform or the padding is not at the end."""
    in_blocks = functools.partial(_with_own_gradient, "blocked", options)

    def on_cuda(x: Operands) -> jax.Array:
        fused = functools.partial(cudnn.attend, options)
        if x.mask is None:
            return fused(x)
        return lax.cond(cudnn.padded_at_end(x.mask), fused, in_blocks, x)

    return (lax.platform_dependent(x, cuda=on_cuda, default=in_blocks),)


def _fused_forward(options: Options, x: Operands) -> tuple[jax.Array, Callable[..., Arrays]]:
    return jax.vjp(lambda q, k, v: _fused(options, x._replace(q=q, k=k, v=v))[0], *x[:3])


def _fused_backward(
    options: Options, x: Operands, out: jax.Array, pull_back: Callable[..., Arrays], dout: jax.Array
) -> Arrays:
    return pull_back(dout)


_FORWARD: dict[str, Callable[..., PyTree]] = {
    "plain": whole.forward,
    "whole": whole.forward,
    "blocked": functools.partial(_in_blocks, blocked.forward),
    "cudnn": _fused_forward,
}
_BACKWARD: dict[str, Callable[..., Arrays]] = {
    "whole": whole.backward,
    "blocked": functools.partial(_in_blocks, blocked.backward),
    "cudnn": _fused_backward,
}
