"""Losses, computed from logits in at least float32.

Name one where a layer takes `loss=`, or pass an instance to set its options. Each gives one value
per entry (a row, a time step or a pixel), so it reduces the last axis of the outputs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdl._util.cross_entropy import integer_cross_entropy
from jaxdl._util.masking import at_least_float32, combine, fill
from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.types import ArrayLike, ArrayT, Shape

__all__ = [
    "KL",
    "MAE",
    "MSE",
    "BinaryCrossEntropy",
    "Cosine",
    "CrossEntropy",
    "Dice",
    "Hinge",
    "Huber",
    "Poisson",
]

LossFunction = Callable[[jax.Array, jax.Array], jax.Array]
# Marks, in the trace of a user's function, a call of a loss that needed the entries' weights.
BLIND_TO_MASKS = "blind_to_masks"


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss, with what it asks of labels and how outputs become predictions."""

    # Decides the metrics: "classes", "binary", "regression" or "other".
    task: ClassVar[str] = "regression"
    # The activation that the loss applies by itself.
    link: ClassVar[str | None] = None
    valid_labels: ClassVar[str] = "finite numbers"

    def __call__(self, outputs: ArrayLike, labels: ArrayLike) -> jax.Array:
        """The loss of each entry.

        Args:
          outputs: (batch, ..., units), before any softmax or sigmoid. (batch,) is one unit.
          labels: in the same shape, which may lack a last axis of 1. Class ids are (batch, ...).

        Returns:
          (batch, ...), with no mean taken over the entries.
        """
        outputs = at_least_float32(outputs)
        outputs = outputs[:, None] if outputs.ndim == 1 else outputs
        self.check_units(outputs.shape[-1])
        return self.per_entry(outputs, self.align(outputs.shape, jnp.asarray(labels)))

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        raise NotImplementedError

    def weighted(self, outputs: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
        """As a call, for a loss under which an entry's value depends on which others count."""
        return self(outputs, labels)

    def counted(self, labels: ArrayT) -> ArrayT | None:
        """False for the aligned labels that stand for "unknown"; None if there are none such."""
        return None

    def for_units(self, units: int) -> "Loss":
        """The loss whose `task`, `link` and `valid_labels` hold for so many units."""
        return self

    def predict(self, outputs: jax.Array) -> jax.Array:
        return outputs

    def check_units(self, units: int) -> None:
        if self.link == "softmax" and units == 1:
            raise ValueError(
                "a softmax over one unit is always 1, so nothing would be learnt. Use "
                "loss='binary_cross_entropy' for a yes-or-no label, or one unit per class."
            )

    def align(self, shape: Shape, labels: ArrayT) -> ArrayT:
        """`labels` in the outputs' `shape`. They are never broadcast."""
        if labels.shape == shape or (*labels.shape, 1) == shape:
            return labels.reshape(shape)
        raise ValueError(
            f"the outputs have shape {shape}, so the labels must too, but they have {labels.shape}."
            + _shape_hint(shape, labels.shape)
        )

    def bad_labels(self, shape: Shape, labels: np.ndarray) -> np.ndarray:
        """True where aligned `labels` are not `valid_labels`."""
        return ~np.isfinite(labels)


def _shape_hint(outputs: Shape, labels: Shape) -> str:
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


def _as_weights(name: str, given: Any) -> tuple[float, ...]:
    """As a tuple, since a loss is hashed and stored."""
    weights = np.asarray(given)
    is_valid = weights.ndim < 2 and weights.dtype.kind in "iuf"
    if not (is_valid and np.isfinite(weights).all() and weights.min(initial=0) >= 0):
        raise ValueError(
            f"{name} must be finite numbers that are not negative, in the order of the units, "
            f"got {given!r}."
        )
    return tuple(map(float, weights.ravel()))


def _check_count(name: str, weights: object, units: int) -> None:
    if isinstance(weights, tuple) and len(weights) != units:
        raise ValueError(f"it has {units} units, but {name} holds {len(weights)} numbers.")


def _check_ignore(loss: "CrossEntropy | Dice") -> None:
    if loss.ignore is not None and not isinstance(loss.ignore, int | np.integer):
        raise TypeError(f"ignore must be one class id, such as 255, got {loss.ignore!r}.")


def _differ(labels: ArrayT, ignore: int | None) -> ArrayT | None:
    if ignore is None:
        return None
    # JAX would wrap -100 round to a uint8.
    return (labels if labels.dtype.itemsize >= 4 else labels.astype(np.float32)) != ignore


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropy(_Smoothed):
    """Softmax cross-entropy for class ids or one-hot rows, told apart by shape.

    `-sum(y * log(softmax(outputs)))`, for outputs of (batch, ..., classes). The labels are ids of
    (batch, ...), or rows of probabilities `y` in the outputs' shape.

    Attributes:
      label_smoothing: `s` in `y = (1 - s) * y + s / classes`.
      class_weights: for each class, a factor for its entries' losses. Unlike a data set's
        `weights` they stay out of the mean's denominator, so they hold at any batch size.
      ignore: a class id, such as 255 or -100, whose entries are masked.

    Example:
      >>> from jaxdl import losses
      >>> loss = losses.CrossEntropy(class_weights=[1, 2])
      >>> print(loss([[0.0, 0.0], [0.0, 0.0]], [0, 1]).round(2))  # log(2), and twice that
      [0.69 1.39]
    """

    class_weights: Sequence[float] | None = None
    ignore: int | None = None

    task = "classes"
    link = "softmax"
    valid_labels = "class ids from 0 to {last_unit}, or rows of probabilities that sum to 1"

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_ignore(self)
        if self.class_weights is not None:
            vars(self)["class_weights"] = _as_weights("class_weights", self.class_weights)

    def check_units(self, units: int) -> None:
        super().check_units(units)
        _check_count("class_weights", self.class_weights, units)

    def align(self, shape: Shape, labels: ArrayT) -> ArrayT:
        if labels.shape in (shape[:-1], (*shape[:-1], 1)):
            return labels.reshape(shape[:-1])
        if labels.shape == shape and self.ignore is not None:
            raise ValueError(
                f"ignore={self.ignore} is a class id, but the labels {labels.shape} are one-hot. "
                "Give ids, or mask the unknown ones with label_masks=."
            )
        if labels.shape == shape:
            return labels
        raise ValueError(
            f"the outputs have shape {shape}, so the labels must be class ids of shape "
            f"{shape[:-1]} or one-hot of shape {shape}, but they have {labels.shape}."
            + _shape_hint(shape, labels.shape)
        )

    def counted(self, labels: ArrayT) -> ArrayT | None:
        return _differ(labels, self.ignore)

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        factors = jnp.asarray(self.class_weights, outputs.dtype) if self.class_weights else None
        if labels.ndim == outputs.ndim:
            labels = labels.astype(outputs.dtype)
            targets = optax.losses.smooth_labels(labels, self.label_smoothing)
            loss = optax.losses.safe_softmax_cross_entropy(outputs, targets)
            return loss if factors is None else loss * jnp.dot(labels, factors, precision="highest")
        ids = labels.astype(jnp.int32)
        valid = (ids == labels) & (ids >= 0) & (ids < outputs.shape[-1])
        loss = integer_cross_entropy(outputs, ids * valid)
        if self.label_smoothing:
            uniform = -jax.nn.log_softmax(outputs).mean(-1)
            loss = (1 - self.label_smoothing) * loss + self.label_smoothing * uniform
        if factors is not None:
            loss *= jnp.take(factors, ids, mode="clip")
        return fill(jnp.where(valid, loss, jnp.nan), self.counted(labels))

    def predict(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs)

    def bad_labels(self, shape: Shape, labels: np.ndarray) -> np.ndarray:
        if labels.ndim == len(shape):
            return _not_distributions(labels)
        whole = labels == np.floor(labels) if labels.dtype.kind == "f" else True
        return combine(~((labels >= 0) & (labels < shape[-1]) & whole), self.counted(labels))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy(_Smoothed):
    """Sigmoid cross-entropy, averaged over the units.

    `-mean(w * y * log(p) + (1 - y) * log(1 - p))` with `p = sigmoid(outputs)`. Outputs and labels
    are (batch, ..., units), and each unit is a yes or no of its own.

    Attributes:
      label_smoothing: `s` in `y = (1 - s) * y + s / 2`.
      positive_weight: `w`, one number or one for each unit. Unlike a data set's `weights` it stays
        out of the mean's denominator, so it holds at any batch size.
    """

    positive_weight: float | Sequence[float] | None = None

    task = "binary"
    link = "sigmoid"
    valid_labels = "between 0 and 1"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (given := self.positive_weight) is not None:
            weights = _as_weights("positive_weight", given)
            vars(self)["positive_weight"] = weights if np.ndim(given) else weights[0]

    def check_units(self, units: int) -> None:
        _check_count("positive_weight", self.positive_weight, units)

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        targets = labels * (1 - self.label_smoothing) + self.label_smoothing / 2
        if self.positive_weight is None:
            return optax.losses.sigmoid_binary_cross_entropy(outputs, targets).mean(-1)
        factors = jnp.broadcast_to(jnp.asarray(self.positive_weight, outputs.dtype), outputs.shape)
        yes, no = jax.nn.log_sigmoid(outputs), jax.nn.log_sigmoid(-outputs)
        return -(factors * targets * yes + (1 - targets) * no).mean(-1)

    def predict(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(outputs)

    def bad_labels(self, shape: Shape, labels: np.ndarray) -> np.ndarray:
        return ~((labels >= 0) & (labels <= 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dice(Loss):
    """One minus the soft Dice score of a row's pixels or steps, averaged over the classes.

    Outputs are (batch, *pixels, units). Labels are ids of (batch, *pixels), or one-hot.

    One unit is a yes or no, by a sigmoid; several are classes, by a softmax. A class scores
    `(2 * sum(p * y) + 1) / (sum(p) + sum(y) + 1)`, and each entry of a row gets the row's loss.

    Attributes:
      ignore: a label, such as 255, whose entries are masked.
      cross_entropy: adds so many times each entry's cross-entropy, which steadies the first steps.
    """

    ignore: int | None = None
    cross_entropy: float = 0.0

    link = "softmax"

    def __post_init__(self) -> None:
        _check_ignore(self)
        if not self.cross_entropy >= 0:
            raise ValueError(f"cross_entropy must not be negative, got {self.cross_entropy}.")

    def for_units(self, units: int) -> Loss:
        return BinaryCrossEntropy() if units == 1 else CrossEntropy(ignore=self.ignore)

    def check_units(self, units: int) -> None:
        pass

    def align(self, shape: Shape, labels: ArrayT) -> ArrayT:
        if len(shape) < 3:
            raise ValueError(
                f"Dice compares the pixels or steps of each row, but the outputs {shape} have "
                "none. Give it (batch, height, width, classes), or use loss='cross_entropy'."
            )
        aligned = self.for_units(shape[-1]).align(shape, labels)
        return aligned[..., 0] if shape[-1] == 1 else aligned

    def counted(self, labels: ArrayT) -> ArrayT | None:
        return _differ(labels, self.ignore)

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        with jax.named_scope(BLIND_TO_MASKS):
            return self.weighted(outputs, labels, jnp.ones(outputs.shape[:-1], outputs.dtype))

    def weighted(self, outputs: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
        units, pixels = outputs.shape[-1], tuple(range(1, outputs.ndim - 1))
        weights = fill(weights, self.counted(labels))
        if labels.ndim == outputs.ndim or units == 1:
            targets = labels.astype(outputs.dtype).reshape(outputs.shape)
        else:
            targets = jax.nn.one_hot(labels.astype(jnp.int32), units, dtype=outputs.dtype)
            valid = (targets.any(-1) & (labels % 1 == 0)) | (weights == 0)
            targets = fill(targets, valid, jnp.nan)
        # Relative to the row's largest, so that a row's own weight does not change its score.
        top = weights.max(pixels, keepdims=True)
        weights = (weights / jnp.where(top == 0, 1, top))[..., None]
        found = self.predict(outputs)
        overlap = (weights * found * targets).sum(pixels, keepdims=True)
        sizes = (weights * (found + targets)).sum(pixels, keepdims=True)
        loss = jnp.broadcast_to(1 - ((2 * overlap + 1) / (sizes + 1)).mean(-1), outputs.shape[:-1])
        if not self.cross_entropy:
            return loss
        return loss + self.cross_entropy * self.for_units(units)(outputs, labels)

    def predict(self, outputs: jax.Array) -> jax.Array:
        return self.for_units(outputs.shape[-1]).predict(outputs)

    def bad_labels(self, shape: Shape, labels: np.ndarray) -> np.ndarray:
        return combine(self.for_units(shape[-1]).bad_labels(shape, labels), self.counted(labels))


@dataclasses.dataclass(frozen=True)
class MSE(Loss):
    """The squared error, averaged over the units.

    `mean((outputs - labels) ** 2)`, for outputs and labels of (batch, ..., units).
    """

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.losses.squared_error(outputs, labels.astype(outputs.dtype)).mean(-1)


@dataclasses.dataclass(frozen=True)
class MAE(Loss):
    """The absolute error, averaged over the units.

    `mean(abs(outputs - labels))`, for outputs and labels of (batch, ..., units).
    """

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.abs(outputs - labels).mean(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Huber(Loss):
    """Half the squared error up to `delta` and linear beyond, averaged over the units.

    With `e = abs(outputs - labels)`, both of (batch, ..., units), a unit's loss is `e ** 2 / 2` if
    `e <= delta`, and otherwise `delta * (e - delta / 2)`.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        if not self.delta > 0:
            raise ValueError(f"Huber: delta must be positive, got {self.delta}.")

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        targets = labels.astype(outputs.dtype)
        return optax.losses.huber_loss(outputs, targets, delta=self.delta).mean(-1)


@dataclasses.dataclass(frozen=True)
class Hinge(Loss):
    """`max(0, 1 - label * output)`, averaged over the units. A label of 0 stands for -1.

    Outputs and labels are (batch, ..., units). The predictions are margins, not probabilities.
    """

    task = "binary"
    valid_labels = "1, and -1 or 0"

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        signs = jnp.where(labels == 0, -1, labels.astype(outputs.dtype))
        return optax.losses.hinge_loss(outputs, signs).mean(-1)

    def bad_labels(self, shape: Shape, labels: np.ndarray) -> np.ndarray:
        return ~np.isin(labels, (-1, 0, 1))


@dataclasses.dataclass(frozen=True)
class Poisson(Loss):
    """`exp(output) - label * output`, averaged over the units: the output is the log of a rate.

    Outputs and counts are (batch, ..., units), and `predict` gives the rate. The constant
    `log(label!)` is left out, so the loss can be negative.
    """

    link = "exp"
    valid_labels = "finite and not negative"

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return (jnp.exp(outputs) - labels * outputs).mean(-1)

    def predict(self, outputs: jax.Array) -> jax.Array:
        return jnp.exp(outputs)

    def bad_labels(self, shape: Shape, labels: np.ndarray) -> np.ndarray:
        return ~np.isfinite(labels) | (labels < 0)


@dataclasses.dataclass(frozen=True)
class KL(Loss):
    """The Kullback-Leibler divergence of `softmax(output)` from the label distribution.

    `sum(y * (log(y) - log(softmax(outputs))))`, for outputs and labels `y` of
    (batch, ..., classes).
    """

    task = "classes"
    link = "softmax"
    valid_labels = "rows of probabilities that sum to 1"

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        # A class of probability 0 adds nothing, even where a logit of -inf rules it out.
        log_predictions = jnp.where(labels == 0, 0, jax.nn.log_softmax(outputs))
        return optax.losses.kl_divergence(log_predictions, labels.astype(outputs.dtype))

    def predict(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs)

    def bad_labels(self, shape: Shape, labels: np.ndarray) -> np.ndarray:
        return _not_distributions(labels)


@dataclasses.dataclass(frozen=True)
class Cosine(Loss):
    """One minus the cosine of the angle between output and label.

    `1 - sum(outputs * labels) / (norm(outputs) * norm(labels))`, over the last axis of
    (batch, ..., units).
    """

    task = "other"

    def per_entry(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.losses.cosine_distance(outputs, labels.astype(outputs.dtype), epsilon=1e-12)


@dataclasses.dataclass(frozen=True)
class _UsersLoss(Loss):
    """A function `(outputs, labels) -> loss per entry`, which may take labels of any shape."""

    function: LossFunction
    task = "other"

    def __call__(self, outputs: ArrayLike, labels: ArrayLike) -> jax.Array:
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

    def align(self, shape: Shape, labels: ArrayT) -> ArrayT:
        return labels

    def bad_labels(self, shape: Shape, labels: np.ndarray) -> np.ndarray:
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
    "dice": Dice,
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
