"""Layers that can learn from inputs alone, through `pretrain_loss`."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from jaxdl import losses
from jaxdl._util import masking
from jaxdl._util.types import ArrayLike, AxisName
from jaxdl.layers.activations import ActivationLike, activate
from jaxdl.layers.base import Context, Params, Result, State, row_ids
from jaxdl.layers.checks import check_choice, check_sizes, feature_count, is_size, store_tuples
from jaxdl.layers.core import survivors
from jaxdl.layers.weighted import Weighted, affine


@dataclasses.dataclass(frozen=True)
class _Pretrainable(Weighted):
    def pretrain_loss(
        self,
        params: Params,
        inputs: ArrayLike,
        key: jax.Array | None = None,
        *,
        mask: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        axis_name: AxisName = None,
    ) -> jax.Array:
        """The unsupervised loss, averaged over the unmasked entries, with this layer's penalty."""
        x, mask = jnp.asarray(inputs), None if mask is None else jnp.asarray(mask)
        dtype = jnp.result_type(jnp.float32, x, *jax.tree.leaves(params))
        ids = row_ids(x.shape[0], axis_name)
        ctx = Context(train=True, dtype=dtype, key=key, masks=(mask,), row_ids=ids)
        per_entry = self._entry_losses(ctx.cast(params), ctx, masking.fill(ctx.cast(x), mask))
        entry_weights = masking.entry_weights(per_entry.shape, mask, weights, dtype)
        return masking.weighted_mean(per_entry, entry_weights, axis_name) + self.penalty(params)

    def _entry_losses(self, params: Params, ctx: Context, x: jax.Array) -> jax.Array:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class AutoEncoder(_Pretrainable):
    """A dense layer that pretrains as a denoising autoencoder with tied weights.


    Pretraining zeroes the share `corruption` of the input, encodes it, decodes it with the
    transposed kernel and `visible_bias`, and scores those logits against the clean input by `loss`.
    The activation is the sigmoid unless it or the network's default is set.
    """

    units: int
    _: dataclasses.KW_ONLY
    activation: ActivationLike | None = None
    corruption: float = 0.3
    loss: str | losses.LossFunction = "mse"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "units")
        losses.resolve(self.loss)
        if not 0 <= self.corruption < 1:
            raise ValueError(f"AutoEncoder: corruption must be in [0, 1), got {self.corruption}.")

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        features = feature_count(xs[0])
        params = self.new_affine(key, (features, self.units))
        return {**params, "visible_bias": jnp.zeros(features, jnp.float32)}, {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return Result(self._encode(params, ctx.cast(xs[0]), ctx.mask))

    def decode(self, params: Params, codes: ArrayLike) -> jax.Array:
        """The inputs that `codes` stand for."""
        return losses.resolve(self.loss).predict(
            self._logits(params, masking.at_least_float32(codes))
        )

    def _encode(self, params: Params, x: jax.Array, real: jax.Array | None) -> jax.Array:
        return activate(self.activation or "sigmoid", affine(params, x), real)

    def _logits(self, params: Params, codes: jax.Array) -> jax.Array:
        return affine({"kernel": params["kernel"].T, "bias": params["visible_bias"]}, codes)

    def _entry_losses(self, params: Params, ctx: Context, x: jax.Array) -> jax.Array:
        seen = jnp.where(survivors(ctx, x, self.corruption), x, 0) if self.corruption else x
        logits = self._logits(params, self._encode(params, seen, ctx.mask))
        return losses.resolve(self.loss)(masking.fill(logits, ctx.mask), x)


def _gaussian_nll(decoded: jax.Array, x: jax.Array) -> jax.Array:
    mean, log_var = jnp.split(decoded, 2, axis=-1)
    return (math.log(2 * math.pi) + log_var + jnp.square(x - mean) * jnp.exp(-log_var)) / 2


# Per distribution: decoder outputs per feature, negative log-likelihood, mean.
_DISTRIBUTIONS: dict[str, tuple[int, Callable[..., jax.Array], Callable[..., jax.Array]]] = {
    "gaussian": (2, _gaussian_nll, lambda decoded: jnp.split(decoded, 2, axis=-1)[0]),
    "bernoulli": (1, optax.losses.sigmoid_binary_cross_entropy, jax.nn.sigmoid),
    "exponential": (1, lambda log_rate, x: jnp.exp(log_rate) * x - log_rate, lambda r: jnp.exp(-r)),
}


@dataclasses.dataclass(frozen=True)
class VariationalAutoencoder(_Pretrainable):
    """Maps inputs to the mean of their latent code, and pretrains on the negative ELBO.

    (batch, ..., features) -> (batch, ..., units).

    Attributes:
      units: the size of the code.
      encoder, decoder: the sizes of their hidden layers.
      activation: of the hidden layers; tanh unless it or the network's default is set.
      distribution: of an input given its code: "gaussian", "bernoulli" or "exponential".
      num_samples: how many codes are drawn for each entry.
    """

    units: int
    _: dataclasses.KW_ONLY
    encoder: Sequence[int] = (100,)
    decoder: Sequence[int] = (100,)
    activation: ActivationLike | None = None
    distribution: str = "gaussian"
    num_samples: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "units", "num_samples")
        store_tuples(self, "encoder", "decoder")
        for field, sizes in (("encoder", self.encoder), ("decoder", self.decoder)):
            if not isinstance(sizes, tuple) or not all(map(is_size, sizes)):
                raise ValueError(
                    f"VariationalAutoencoder: {field} must be a list of positive ints, one for "
                    f"each hidden layer; got {sizes!r}."
                )
        check_choice(self, "distribution", _DISTRIBUTIONS)

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        features = feature_count(xs[0])
        decoded = _DISTRIBUTIONS[self.distribution][0] * features
        sizes = {
            "encoder": (features, *self.encoder, 2 * self.units),
            "decoder": (self.units, *self.decoder, decoded),
        }
        return {
            half: {
                f"dense_{n}": self.new_affine(
                    jax.random.fold_in(half_key, n), sizes[half][n : n + 2]
                )
                for n in range(len(sizes[half]) - 1)
            }
            for half, half_key in zip(sizes, jax.random.split(key), strict=True)
        }, {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return Result(self._encode(params, ctx.cast(xs[0]), ctx.mask)[0])

    def decode(self, params: Params, codes: ArrayLike) -> jax.Array:
        """The mean of the inputs that `codes` stand for; standard normal codes generate data."""
        mean = _DISTRIBUTIONS[self.distribution][2]
        return mean(self._stack(params["decoder"], masking.at_least_float32(codes)))

    def _stack(self, layers: Params, x: jax.Array, real: jax.Array | None = None) -> jax.Array:
        for n in range(len(layers) - 1):
            x = activate(self.activation or "tanh", affine(layers[f"dense_{n}"], x), real)
        return affine(layers[f"dense_{len(layers) - 1}"], x)

    def _encode(self, params: Params, x: jax.Array, real: jax.Array | None) -> list[jax.Array]:
        return jnp.split(self._stack(params["encoder"], x, real), 2, axis=-1)

    def _entry_losses(self, params: Params, ctx: Context, x: jax.Array) -> jax.Array:
        mean, log_var = self._encode(params, x, ctx.mask)
        divergence = -(1 + log_var - jnp.square(mean) - jnp.exp(log_var)).sum(-1) / 2
        # Drawn in float32, so that the noise is the same under x64.
        shape = (*mean.shape[1:-1], self.num_samples, self.units)
        noise = jax.vmap(lambda key: jax.random.normal(key, shape, jnp.float32))(ctx.row_keys())
        codes = mean[..., None, :] + jnp.exp(log_var / 2)[..., None, :] * noise
        nll = _DISTRIBUTIONS[self.distribution][1]
        decoded = self._stack(params["decoder"], codes, ctx.mask)
        return divergence + nll(decoded, x[..., None, :]).sum(-1).mean(-1)
