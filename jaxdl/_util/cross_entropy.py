"""The cross-entropy of class ids."""

import jax
import jax.numpy as jnp
import optax


@jax.custom_jvp
def integer_cross_entropy(logits: jax.Array, ids: jax.Array) -> jax.Array:
    """Indexing's gradient is a scatter, for which XLA writes out every logit's in float32."""
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, ids)


@integer_cross_entropy.defjvp
def _loss_and_tangent(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, object]
) -> tuple[jax.Array, jax.Array]:
    logits, ids = primals
    log_total = jax.nn.logsumexp(logits, -1, keepdims=True)
    losses = log_total - jnp.take_along_axis(logits, ids[..., None], -1)
    is_label = ids[..., None] == jnp.expand_dims(
        jnp.arange(logits.shape[-1]), tuple(range(ids.ndim))
    )
    slopes = jnp.exp(logits - log_total) - is_label.astype(logits.dtype)
    return losses[..., 0], (slopes * tangents[0]).sum(-1)
