"""Classifier and Regressor."""

import dataclasses
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_random_state, check_scalar, column_or_1d
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxdl import layers as L
from jaxdl import losses
from jaxdl.data import Classes, MultiDataSet, Standardize, Table, Vectorizer
from jaxdl.data.batching import round_up
from jaxdl.data.spelling import fold
from jaxdl.data.tables import is_instance
from jaxdl.data.vectorizing import inferring
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.groups import Group
from jaxdl.inference.prediction import predict
from jaxdl.network.graph import Graph
from jaxdl.sklearn import networks, training
from jaxdl.storage.models import Model

_PREDICTED_ROWS = 256  # always, so that not even a row's rounding depends on the others
_FEWEST_HELD_OUT = 10
_MOST_HELD_OUT = 20_000
_FRAMES = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"))


class _Estimator(BaseEstimator):
    def __init__(
        self,
        *,
        net: Graph | Callable[[Vectorizer], Graph] | None = None,
        vectorizer: Vectorizer | None = None,
        hidden: int | Sequence[int] = (128, 64),
        dropout: float = 0.0,
        learning_rate: float = 5e-3,
        weight_decay: float = 0.05,
        batch_size: int = 256,
        max_epochs: int = 50,
        validation_fraction: float = 0.1,
        patience: int = 4,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.net, self.vectorizer, self.hidden, self.dropout = net, vectorizer, hidden, dropout
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.batch_size, self.max_epochs, self.patience = batch_size, max_epochs, patience
        self.validation_fraction, self.random_state = validation_fraction, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_trained")

    @property
    def model_(self) -> Model:
        """The trained network with its Vectorizer, for `jaxdl.save`, requests and `grow`."""
        check_is_fitted(self)
        trained, vec = self._trained, self.vectorizer_
        params = trained.params
        params = networks.unpadded(vec, trained.net, params) if self._is_padded else params
        encoders, columns = self._label()
        label = {trained.net.outputs[0]: Group(tuple(encoders), len(encoders) > 1)}
        learnt = Vectorizer({"label": encoders}).fit(columns).learnt
        schema = type(vec.schema)(vec.schema.inputs, label, {}, "error")
        vec = Vectorizer.of(schema, {**vec.learnt, **learnt})
        return Model(trained.net, params, trained.state, vec)

    def _label(self) -> tuple[list[Encoder], dict[str, ArrayLike]]:
        """The label's encoders, and columns from which they learn what `fit` found."""
        raise NotImplementedError

    def _table(self, X: Any, *, reset: bool) -> tuple[Table, int]:
        """With the names of fitting, whatever `X` is now; and its number of rows."""
        if isinstance(X, Table):
            table, count = self._table(X.source, reset=reset)
            return dataclasses.replace(X, source=table.source), count
        if is_frame := any(is_instance(X, *kind) for kind in _FRAMES):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            # A list with text becomes an array of objects, so its other cells keep their type.
            is_list = isinstance(X, list) and np.asarray(X).dtype.kind == "U"
            X = np.array(X, object) if is_list else X
            X = validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False)
        if reset:
            own = (
                X.column_names if is_instance(X, "pyarrow", "Table") else getattr(X, "columns", [])
            )
            is_named = is_frame and all(isinstance(name, str) for name in own)
            self._columns = list(own) if is_named else [f"x{i}" for i in range(X.shape[1])]
        if not is_frame:
            return Table(dict(zip(self._columns, X.T, strict=True))), len(X)
        if is_instance(X, "pandas", "DataFrame"):
            X = X.set_axis(self._columns, axis=1).reset_index(drop=True)
        return Table(X), len(X)

    def _encoded(self, table: Table) -> MultiDataSet:
        rows = self.vectorizer_.transform(table, labels=False, max_bytes=1 << 62)
        return networks.padded(self.vectorizer_, rows) if self._is_padded else rows

    def _fit_vectorizer(self, table: Table) -> Vectorizer:
        if self.vectorizer is not None:
            if not isinstance(self.vectorizer, Vectorizer):
                raise TypeError(f"vectorizer must be a Vectorizer, got {self.vectorizer!r}.")
            return Vectorizer.of(self.vectorizer.schema.inputs_only(), None).fit(table)
        inputs, _, left_out = inferring.choose(table, None, ())
        self.left_out_ = left_out
        if not inputs:
            raise ValueError(f"No column of X can serve as an input: {left_out}.")
        return Vectorizer(inputs).fit(table)

    def _fit(self, X: object, labels: np.ndarray, weights: np.ndarray, head: L.Output) -> Self:
        for name in ("batch_size", "max_epochs", "patience"):
            check_scalar(getattr(self, name), name, numbers.Integral, min_val=1)
        for name in ("learning_rate", "weight_decay", "validation_fraction"):
            most = 0.9 if name == "validation_fraction" else None
            check_scalar(getattr(self, name), name, numbers.Real, min_val=0, max_val=most)
        table, count = self._table(X, reset=True)
        if count != len(labels) or count < 2:
            raise ValueError(
                f"X has {count} sample(s) and y has {len(labels)}; both need the same, 2 or more."
            )
        self.left_out_ = {}
        self.vectorizer_, self._is_padded = self._fit_vectorizer(table), self.net is None
        if self.net is None:
            net = networks.default(
                self.vectorizer_, head, np.ravel(self.hidden).tolist(), self.dropout
            )
        else:
            net = self.net if isinstance(self.net, Graph) else self.net(self.vectorizer_)
        if not isinstance(net, Graph) or len(net.outputs) != 1 or not net.plan.scored:
            raise ValueError(f"net must be a network with one output that has a loss, got {net!r}.")
        self._check_head(net, head)

        random = check_random_state(self.random_state)
        rows, held_out = self._split(random.permutation(np.flatnonzero(weights)), labels)
        data = self._encoded(table).replace(labels=labels, weights=weights.astype(np.float32))
        self._trained = training.train(
            net,
            data,
            rows,
            held_out,
            selector=networks.first_kernel(net) if self.net is None else None,
            learning_rate=float(self.learning_rate),
            weight_decay=float(self.weight_decay),
            batch_size=int(self.batch_size),
            max_epochs=self.max_epochs,
            patience=self.patience,
            seed=random.randint(2**31 - 1),
        )
        self.n_iter_, self.losses_ = self._trained.epochs, self._trained.losses
        return self

    def _check_head(self, net: Graph, default: L.Output) -> None:
        """Refuses a net whose predictions would not mean what the default's do."""

    def _split(self, rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evenly through the sorted labels, so that a class's first rows stay for training."""
        count = min(int(self.validation_fraction * len(rows)), _MOST_HELD_OUT)
        if count < _FEWEST_HELD_OUT:
            return rows, rows[:0]
        keys = labels.reshape(len(labels), -1)[rows, 0]
        order = np.argsort(keys, kind="stable")
        places = ((np.arange(count) + 0.5) * len(rows) / count).astype(int)
        if labels.dtype.kind == "i":
            places = places[keys[order[places]] == keys[order[places - 1]]]
        return np.delete(rows[order], places), rows[order[places]]

    def _predict(self, X: object) -> np.ndarray:
        check_is_fitted(self)
        table, count = self._table(X, reset=False)
        rows, trained = self._encoded(table), self._trained
        rows = rows.pad(round_up(count, _PREDICTED_ROWS)) if count else rows
        found = predict(
            trained.net, trained.params, trained.state, rows, batch_size=_PREDICTED_ROWS
        )
        return np.asarray(found, np.float64)

    def _note_label(self, y: object) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        names = getattr(y, "columns", [getattr(y, "name", None)])
        self._label_names = [name if isinstance(name, str) and name else "y" for name in names]

    def _label_columns(self, count: int) -> list[str]:
        """Named as `y` was, but never as a column of `X`, whose place they would take."""
        names = self._label_names
        names = names if len(set(names)) == count else [f"y{i}" for i in range(count)]
        while set(map(fold, names)) & set(map(fold, self._columns)):
            names = [f"{name}_label" for name in names]
        return names


def _weights(given: ArrayLike | None, count: int) -> np.ndarray:
    weights = np.ones(count) if given is None else np.asarray(given, np.float64)
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape ({count},), got {weights.shape}.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must be finite and not negative.")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row, so there is nothing to learn from.")
    return weights


class Classifier(ClassifierMixin, _Estimator):
    """A network for a frame or an array of numbers, text and dates, with gaps.

    `X` is (rows, columns), and `y` and `sample_weight` are (rows,).

    It trains with AdamW, averages the weights over the last steps, and stops early. `fit` sets
    `classes_`, `vectorizer_`, `left_out_` (why each unused column is), `n_iter_` (epochs) and
    `losses_` (after each round, on the held-out rows).

    Args:
      net: in place of the default, a network for the Vectorizer's inputs, or a function that makes
        one from the fitted Vectorizer. Its output has a unit for each class, or one for two.
      vectorizer: in place of an inferred one. Its inputs are fitted anew by each `fit`.
      hidden, dropout: the default network's dense layers, and the dropout after each.
      max_epochs: an epoch has 16 steps or more, even if that repeats rows.
      validation_fraction: the rows, up to 20,000, that decide when to stop. If they are fewer than
        10, it trains on all rows for `max_epochs`.
      patience: rounds without a gain. A round is an epoch, or 512 steps if that is less.
      class_weight: "balanced", or a dict by class. It multiplies `sample_weight`.
    """

    def __init__(
        self,
        *,
        net: Graph | Callable[[Vectorizer], Graph] | None = None,
        vectorizer: Vectorizer | None = None,
        hidden: int | Sequence[int] = (128, 64),
        dropout: float = 0.0,
        learning_rate: float = 5e-3,
        weight_decay: float = 0.05,
        batch_size: int = 256,
        max_epochs: int = 50,
        validation_fraction: float = 0.1,
        patience: int = 4,
        class_weight: str | Mapping[Hashable, float] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        super().__init__(
            net=net,
            vectorizer=vectorizer,
            hidden=hidden,
            dropout=dropout,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            batch_size=batch_size,
            max_epochs=max_epochs,
            validation_fraction=validation_fraction,
            patience=patience,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def fit(self, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fits the Vectorizer and trains the network."""
        self._note_label(y)
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        self.classes_, ids = np.unique(y, return_inverse=True)
        weights = _weights(sample_weight, len(ids)) * compute_sample_weight(self.class_weight, y)
        if len(np.unique(ids[weights > 0])) < 2:
            raise ValueError("y has only one class with any weight, and two or more are needed.")
        return self._fit(X, ids.astype(np.int32), weights, L.Output(len(self.classes_)))

    def _check_head(self, net: Graph, default: L.Output) -> None:
        (layer,) = net.plan.scored.values()
        units, link = getattr(layer, "units", default.units), losses.resolve(layer.loss).link
        if (units, link) != (default.units, "softmax") and (default.units, link) != (2, "sigmoid"):
            raise ValueError(
                f"y has {default.units} classes, so net must end with Output({default.units})"
                + ", or Output(1, loss='binary_cross_entropy')" * (default.units == 2)
                + f", but it ends with {layer!r}."
            )

    def predict_proba(self, X: object) -> np.ndarray:
        """(rows, classes), in the order of `classes_`."""
        found = self._predict(X)
        found = np.hstack([1 - found, found]) if found.shape[1] == 1 else found
        return found / found.sum(1, keepdims=True)

    def predict(self, X: object) -> np.ndarray:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def _label(self) -> tuple[list[Encoder], dict[str, ArrayLike]]:
        (name,), classes = self._label_columns(1), self.classes_.tolist()
        return [Classes(name, names=classes)], {name: classes}


class Regressor(RegressorMixin, _Estimator):
    """As `Classifier`, for one quantity or several, which are standardised for training.

    `X` is (rows, columns), and `y` is (rows,) or (rows, quantities).

    The default loss is the squared error. A `net` of your own has a unit for each quantity.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fits the Vectorizer and trains the network."""
        self._note_label(y)
        values = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        self._mean, spread = values.mean(0), values.std(0)
        self._std = np.where(spread > 0, spread, 1.0)
        scaled = ((values - self._mean) / self._std).reshape(len(values), -1).astype(np.float32)
        head = L.Output(scaled.shape[1], loss="mse")
        return self._fit(X, scaled, _weights(sample_weight, len(scaled)), head)

    def predict(self, X: object) -> np.ndarray:
        """In the units and the shape of `y`."""
        found = self._predict(X)
        return found.reshape(len(found), *np.shape(self._mean)) * self._std + self._mean

    def _label(self) -> tuple[list[Encoder], dict[str, ArrayLike]]:
        means, stds = np.ravel(self._mean), np.ravel(self._std)
        names = self._label_columns(len(means))
        ends = np.stack([means - stds, means + stds], 1)
        return [Standardize(name) for name in names], dict(zip(names, ends, strict=True))
