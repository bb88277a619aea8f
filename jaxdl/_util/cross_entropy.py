"""The cross-entropy of class ids, in the form that suits the platform."""

import jax
import jax.numpy as jnp
import optax


def integer_cross_entropy(logits: jax.Array, ids: jax.Array) -> jax.Array:
    on_cpu = jax.default_backend() == "cpu"
    return (_by_indexing if on_cpu else _without_scatter)(logits, ids)


_by_indexing = optax.losses.softmax_cross_entropy_with_integer_labels


@jax.custom_jvp
def _without_scatter(logits: jax.Array, ids: jax.Array) -> jax.Array:
    """Indexing's gradient is a scatter, for which a GPU writes out every logit's in float32."""
    return _by_indexing(logits, ids)


@_without_scatter.defjvp
def _without_scatter_jvp(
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
