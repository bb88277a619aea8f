"""Losses, computed from logits in at least float32.

Name one where a layer takes `loss=`, or pass an instance to set its options. Each gives one value
per entry (a row, a time step or a pixel), so it reduces the last axis of the outputs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdl._util.masking import at_least_float32
from jaxdl._util.text import did_you_mean, listing

__all__ = [
    "KL",
    "MAE",
    "MSE",
    "BinaryCrossEntropy",
    "Cosine",
    "CrossEntropy",
    "Hinge",
    "Huber",
    "Poisson",
]

LossFunction = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss, with what it asks of labels and how outputs become predictions."""

    # Decides the metrics: "classes", "binary", "regression" or "other".
    task: ClassVar[str] = "regression"
    # The activation that the loss applies by itself.
    link: ClassVar[str | None] = None
    valid_labels: ClassVar[str] = "finite numbers"

    def __call__(self, outputs: Any, labels: Any) -> jax.Array:
        """The loss of each entry."""
        outputs = at_least_float32(outputs)
        outputs = outputs[:, None] if outputs.ndim == 1 else outputs
        self.check_units(outputs.shape[-1])
        return self.per_entry(outputs, self.align(outputs.shape, jnp.asarray(labels)))

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        raise NotImplementedError

    def predict(self, outputs: jax.Array) -> jax.Array:
        return outputs

    def check_units(self, units: int) -> None:
        if self.link == "softmax" and units == 1:
            raise ValueError(
                "a softmax over one unit is always 1, so nothing would be learnt. Use "
                "loss='binary_cross_entropy' for a yes-or-no label, or one unit per class."
            )

    def align(self, shape: tuple[int, ...], labels: Any) -> Any:
        """`labels` in the outputs' `shape`. They are never broadcast."""
        if labels.shape == shape or (*labels.shape, 1) == shape:
            return labels.reshape(shape)
        raise ValueError(
            f"the outputs have shape {shape}, so the labels must too, but they have {labels.shape}."
            + _shape_hint(shape, labels.shape)
        )

    def bad_labels(self, shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
        """True where aligned `labels` are not `valid_labels`."""
        return ~np.isfinite(labels)


def _shape_hint(outputs: tuple[int, ...], labels: tuple[int, ...]) -> str:
    if len(outputs) > 2 and len(labels) < len(outputs) and labels[:2] != outputs[:2]:
        return " For one label per row, put Flatten, a global pooling or LastTimeStep before it."
    return " For class ids use loss='cross_entropy'." if labels == outputs[:-1] else ""


def _not_distributions(labels: np.ndarray) -> np.ndarray:
    off = ~(np.abs(labels.sum(-1, keepdims=True, dtype=np.float64) - 1) < 1e-2)
    return (labels < 0) | off


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Smoothed(Loss):
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing < 1:
            raise ValueError(f"label_smoothing must be in [0, 1), got {self.label_smoothing}.")


@dataclasses.dataclass(frozen=True)
class CrossEntropy(_Smoothed):
    """Softmax cross-entropy for class ids or one-hot rows, told apart by shape."""

    task = "classes"
    link = "softmax"
    valid_labels = "class ids from 0 to {last_unit}, or rows of probabilities that sum to 1"

    def align(self, shape: tuple[int, ...], labels: Any) -> Any:
        if labels.shape in (shape[:-1], (*shape[:-1], 1)):
            return labels.reshape(shape[:-1])
        if labels.shape == shape:
            return labels
        raise ValueError(
            f"the outputs have shape {shape}, so the labels must be class ids of shape "
            f"{shape[:-1]} or one-hot of shape {shape}, but they have {labels.shape}."
            + _shape_hint(shape, labels.shape)
        )

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        if labels.ndim == outputs.ndim:
            targets = optax.losses.smooth_labels(labels.astype(outputs.dtype), self.label_smoothing)
            return optax.losses.safe_softmax_cross_entropy(outputs, targets)
        ids = labels.astype(jnp.int32)
        valid = (ids == labels) & (ids >= 0) & (ids < outputs.shape[-1])
        loss = _integer_cross_entropy(outputs, ids * valid)
        if self.label_smoothing:
            uniform = -jax.nn.log_softmax(outputs).mean(-1)
            loss = (1 - self.label_smoothing) * loss + self.label_smoothing * uniform
        return jnp.where(valid, loss, jnp.nan)

    def predict(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs)

    def bad_labels(self, shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
        if labels.ndim == len(shape):
            return _not_distributions(labels)
        whole = labels == np.floor(labels) if labels.dtype.kind == "f" else True
        return ~((labels >= 0) & (labels < shape[-1]) & whole)


def _integer_cross_entropy(logits: jax.Array, ids: jax.Array) -> jax.Array:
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


@dataclasses.dataclass(frozen=True)
class BinaryCrossEntropy(_Smoothed):
    """Sigmoid cross-entropy, averaged over the units."""

    task = "binary"
    link = "sigmoid"
    valid_labels = "between 0 and 1"

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        targets = labels * (1 - self.label_smoothing) + self.label_smoothing / 2
        return optax.losses.sigmoid_binary_cross_entropy(outputs, targets).mean(-1)

    def predict(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(outputs)

    def bad_labels(self, shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
        return ~((labels >= 0) & (labels <= 1))


@dataclasses.dataclass(frozen=True)
class MSE(Loss):
    """The squared error, averaged over the units."""

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.losses.squared_error(outputs, labels.astype(outputs.dtype)).mean(-1)


@dataclasses.dataclass(frozen=True)
class MAE(Loss):
    """The absolute error, averaged over the units."""

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.abs(outputs - labels).mean(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Huber(Loss):
    """Half the squared error up to `delta` and linear beyond, averaged over the units."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        if not self.delta > 0:
            raise ValueError(f"Huber: delta must be positive, got {self.delta}.")

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        targets = labels.astype(outputs.dtype)
        return optax.losses.huber_loss(outputs, targets, delta=self.delta).mean(-1)


@dataclasses.dataclass(frozen=True)
class Hinge(Loss):
    """`max(0, 1 - label * output)`, averaged over the units. A label of 0 stands for -1."""

    task = "binary"
    valid_labels = "1, and -1 or 0"

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        signs = jnp.where(labels == 0, -1, labels.astype(outputs.dtype))
        return optax.losses.hinge_loss(outputs, signs).mean(-1)

    def bad_labels(self, shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
        return ~np.isin(labels, (-1, 0, 1))


@dataclasses.dataclass(frozen=True)
class Poisson(Loss):
    """`exp(output) - label * output`, averaged over the units: the output is the log of a rate."""

    link = "exp"
    valid_labels = "finite and not negative"

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return (jnp.exp(outputs) - labels * outputs).mean(-1)

    def predict(self, outputs: jax.Array) -> jax.Array:
        return jnp.exp(outputs)

    def bad_labels(self, shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
        return ~np.isfinite(labels) | (labels < 0)


@dataclasses.dataclass(frozen=True)
class KL(Loss):
    """The Kullback-Leibler divergence of `softmax(output)` from the label distribution."""

    task = "classes"
    link = "softmax"
    valid_labels = "rows of probabilities that sum to 1"

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        # A class of probability 0 adds nothing, even where a logit of -inf rules it out.
        log_predictions = jnp.where(labels == 0, 0, jax.nn.log_softmax(outputs))
        return optax.losses.kl_divergence(log_predictions, labels.astype(outputs.dtype))

    def predict(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs)

    def bad_labels(self, shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
        return _not_distributions(labels)


@dataclasses.dataclass(frozen=True)
class Cosine(Loss):
    """One minus the cosine of the angle between output and label."""

    task = "other"

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.losses.cosine_distance(outputs, labels.astype(outputs.dtype), epsilon=1e-12)


@dataclasses.dataclass(frozen=True)
class _UsersLoss(Loss):
    """A function `(outputs, labels) -> loss per entry`, which may take labels of any shape."""

    function: LossFunction
    task = "other"

    def __call__(self, outputs: Any, labels: Any) -> jax.Array:
        outputs, labels = at_least_float32(outputs), jnp.asarray(labels)
        if (*labels.shape, 1) == outputs.shape and self._broadcasts(outputs, labels):
            labels = labels[..., None]
        losses = jnp.asarray(self.function(outputs, labels))
        if losses.ndim == 0 or losses.shape != outputs.shape[: losses.ndim]:
            raise ValueError(
                f"the loss function must return one value per entry, {outputs.shape[:-1]} for "
                f"outputs of {outputs.shape}, but returned shape {losses.shape}. Leave the mean "
                "over the batch to jaxdl, which skips padding."
            )
        return losses.mean(-1) if losses.ndim == outputs.ndim > 1 else losses

    def _broadcasts(self, outputs: jax.Array, labels: jax.Array) -> bool:
        """Whether the function would pair (N, 1) with (N,) into (N, N)."""
        try:
            with jax.numpy_rank_promotion("raise"):
                jax.eval_shape(lambda *args: self.function(*args), outputs, labels)
        except ValueError:
            return True
        return False

    def align(self, shape: tuple[int, ...], labels: Any) -> Any:
        return labels

    def bad_labels(self, shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
        return np.zeros(labels.shape, bool)


BY_NAME: dict[str, type[Loss]] = {
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "mse": MSE,
    "mae": MAE,
    "huber": Huber,
    "hinge": Hinge,
    "poisson": Poisson,
    "kl": KL,
    "cosine": Cosine,
}


def resolve(loss: str | LossFunction) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        raise TypeError(f"The loss {loss.__name__} is a class; pass an instance of it.")
    if callable(loss):
        return _UsersLoss(loss)
    if loss not in BY_NAME:
        raise ValueError(
            f"Unknown loss {loss!r}. Give a function or one of: {listing(BY_NAME)}."
            + did_you_mean(loss, BY_NAME)
        )
    return BY_NAME[loss]()
