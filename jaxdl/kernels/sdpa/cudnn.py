"""cuDNN's fused attention, for the calls whose meaning it shares."""

import jax
import jax.numpy as jnp

from jaxdl._util import masking
from jaxdl.kernels.sdpa.pattern import Operands, Options


def compute_capability() -> float:
    """Of the default device, or 0 if that is not NVIDIA's. JAX cannot trace cuDNN without one."""
    device = jax.local_devices()[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return float(device.compute_capability) if is_cuda else 0.0


def applies(options: Options, x: Operands) -> bool:
    (_, queries, _, size), keys = x.q.shape, x.k.shape[1]
    return (
        x.q.dtype in (jnp.bfloat16, jnp.float16)
        and not options.dropout  # cuDNN's dropout would depend on the devices
        and (x.mask is None or x.mask.shape[1:] == (1, 1, keys))  # a mask of padding only
        and queries > 1
        and (not options.causal or queries == keys)  # it aligns the first query and key
        # With both, a padded query may have nothing to attend to.
        and (options.window is None or (options.causal and x.mask is None))
        and size == x.v.shape[3]
        and size % 8 == 0
        and compute_capability() >= 8
        and size <= (256 if compute_capability() >= 9 else 128)
    )


def padded_at_end(mask: jax.Array) -> jax.Array:
    """Whether the rows' lengths say all that the mask does."""
    return (mask[..., :-1] >= mask[..., 1:]).all()


def attend(options: Options, x: Operands) -> jax.Array:
    q, k, v, lengths = x.q, x.k, x.v, None
    if x.mask is not None:
        real = jnp.broadcast_to(x.mask[:, 0, 0], k.shape[:2])
        q, k, v = masking.fill(q, real[:, 0]), masking.fill(k, real), masking.fill(v, real)
        # An empty row attends to one key of zeros, which gives zeros.
        lengths = jnp.maximum(real.sum(1, dtype=jnp.int32), 1)
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=options.scale,
        is_causal=options.causal,
        key_value_seq_lengths=lengths,
        local_window_size=None if options.window is None else (options.window - 1, 0),
        implementation="cudnn",
    )
