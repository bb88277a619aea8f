"""Batches as loaders give them: which keys of a dict are inputs, labels, masks and weights."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeGuard

import numpy as np

from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.warning import warn
from jaxdl.data import sparse
from jaxdl.data.dataset import MultiDataSet, as_dataset
from jaxdl.data.matching import Group, RowsError, as_group
from jaxdl.data.tables import is_instance

Labels = Literal["needed", "optional", "unread"]
# For each field of a MultiDataSet, its key in a batch, or its members' keys by their names.
_Layout = dict[str, str | dict[str, str]]

_INPUT_KEYS = ("inputs", "features", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "output", "outputs", "y")
_FIELD_KEYS = {
    "feature_masks": "feature_masks",
    "label_masks": "label_masks",
    "weights": "weights",
    "sample_weight": "weights",
    "row_mask": "row_mask",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Naming:
    """Makes a MultiDataSet of a batch for a network with these inputs and scored outputs.

    Attributes:
      any_key: whether the only input's name was not chosen by the user, so that any key may serve.
      labels: "optional" is for a `loss_fn`, which gets the other keys where there are no labels.
    """

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    any_key: bool = False
    labels: Labels = "needed"
    _layouts: dict[tuple[str, ...], _Layout] = dataclasses.field(default_factory=dict)

    def __call__(self, batch: object) -> MultiDataSet:
        if hasattr(batch, "shape"):
            return self._unlabelled(batch)
        if isinstance(batch, Mapping):
            return self._of_dict(batch)
        if isinstance(batch, tuple | list) and batch:
            if len(batch) == 1:
                return self._unlabelled(batch[0])
            by_position = len(batch) == len(self.inputs) and hasattr(batch[0], "shape")
            if by_position and self.labels == "unread":
                return MultiDataSet(batch)
        return as_dataset(batch)

    def if_dict(self, batch: object) -> object:
        """Anything but a dict is left as it is, since a step takes a pair unchecked."""
        return self(batch) if isinstance(batch, Mapping) else batch

    def for_step(self, batch: object) -> object:
        batch = self.if_dict(batch)
        return sparse.dense(as_dataset(batch)) if sparse.holds_sparse(batch) else batch

    def are_batches(self, dicts: Sequence[Mapping[str, object]]) -> bool:
        """Two dicts may instead be `(features, labels)`, and are if they can be."""
        if len(dicts) != 2:
            return True
        if dicts[0].keys() != dicts[1].keys():
            return False
        if len(dicts[0]) > len(self.inputs):
            return True
        if isinstance(dicts, list) and self.labels == "optional":
            warn(
                "The data is a list of two dicts, which is read as [features, labels]. If so, "
                "write it as a tuple; if they are two batches, pass lambda: iter(batches)."
            )
        return False

    def _unlabelled(self, features: Group) -> MultiDataSet:
        batch = MultiDataSet(features)
        if self.labels == "needed":
            raise TypeError(
                "A batch needs labels: give a pair (features, labels), a dict by name or a "
                "MultiDataSet."
            )
        return batch

    def _of_dict(self, batch: Mapping[str, object]) -> MultiDataSet:
        if (keys := tuple(batch)) not in self._layouts:
            self._layouts[keys] = self._layout({key: _axes(batch[key]) for key in keys})
        fields = {
            field: _array(batch, place)
            if isinstance(place, str)
            else {name: _array(batch, key) for name, key in place.items()}
            for field, place in self._layouts[keys].items()
        }
        return MultiDataSet(**fields)

    def _layout(self, axes: Mapping[str, int | None]) -> _Layout:
        labels = self._label_keys(axes)
        inputs = self._input_keys(axes)
        if scalars := [key for key in (*inputs.values(), *labels.values()) if axes[key] == 0]:
            raise RowsError(f"batch[{scalars[0]!r}] is a scalar; its first axis must be the rows.")
        free = [key for key in axes if key not in (*inputs.values(), *labels.values())]
        groups = {"features": inputs, "labels": labels}
        for field, keys in (("feature_masks", inputs), ("label_masks", labels)):
            groups[field] = {n: f"{k}_mask" for n, k in keys.items() if f"{k}_mask" in free}
        ids = self.inputs[0] if len(self.inputs) == 1 else "input_ids"
        if "attention_mask" in free and ids in inputs:
            groups["feature_masks"].setdefault(ids, "attention_mask")

        layout: _Layout = {}
        for field, keys in groups.items():
            names = self.inputs if field.startswith("feature") else self.outputs
            if keys:
                layout[field] = keys if len(names) > 1 else keys[names[0]]
        for key in free:
            if key in _FIELD_KEYS:
                layout.setdefault(_FIELD_KEYS[key], key)
        used = [k for p in layout.values() for k in ([p] if isinstance(p, str) else p.values())]
        unused = [key for key in free if key not in used and axes[key]]

        if self.labels == "unread":
            layout = {f: p for f, p in layout.items() if f.startswith(("feature", "row"))}
            unused = [key for key in unused if key not in (*_LABEL_KEYS, *self.outputs)]
        elif unused and not labels and self.labels == "optional":
            layout["labels"], unused = {key: key for key in unused}, []
        if unused:
            warn(
                f"Nothing reads the batch's {_quoted(unused)}. A mask's key is that of its array "
                "with '_mask' added, and the weights' is 'weights'; drop the keys that are neither."
            )
        return layout

    def _input_keys(self, axes: Mapping[str, int | None]) -> dict[str, str]:
        if not (missing := [name for name in self.inputs if name not in axes]):
            return {name: name for name in self.inputs}
        if not self.any_key:
            hint = did_you_mean(missing[0], [str(key) for key in axes if key not in self.inputs])
            raise _refusal(axes, f"none is the input {_quoted(missing)}.{hint} Rename the keys.")
        if len(axes) == 1:
            return {missing[0]: next(iter(axes))}
        others = {*self.outputs, *_LABEL_KEYS, *_FIELD_KEYS, "attention_mask"}
        others |= {f"{key}_mask" for key in axes}
        found = [key for key in axes if key not in others and axes[key] is not None]
        found = [key for key in found if key in _INPUT_KEYS] or found
        found = [key for key in found if axes[key]] or found
        if len(found) != 1:
            which = f"any of {_quoted(found)} could be" if found else "none can be"
            raise _refusal(axes, f"{which} the input. Name it {missing[0]!r}.")
        return {missing[0]: found[0]}

    def _label_keys(self, axes: Mapping[str, int | None]) -> dict[str, str]:
        """Empty if they are not all there, and need not be."""
        if not (missing := [name for name in self.outputs if name not in axes]):
            return {name: name for name in self.outputs}
        found = [key for key in axes if key in _LABEL_KEYS and key not in self.inputs]
        found = [key for key in found if axes[key] is not None] or found
        if len(self.outputs) == len(found) == 1:
            return {missing[0]: found[0]}
        if self.labels != "needed":
            return {}
        if len(self.outputs) > 1:
            problem = f"none holds the labels of {_quoted(missing)}. Name them as their outputs."
        elif found:
            problem = f"any of {_quoted(found)} could be the labels. Name them {missing[0]!r}."
        else:
            problem = f"none holds the labels. Name them 'label' or {missing[0]!r}."
        raise _refusal(axes, problem)


def _refusal(axes: Mapping[str, int | None], problem: str) -> ValueError:
    message = f"The batch has the keys {_quoted(list(axes))}, and {problem}"
    if texts := [key for key, count in axes.items() if count is None]:
        message += (
            f" There is no array of numbers under {_quoted(texts)}; jaxdl.data.Vectorizer turns "
            "text and tables into numbers."
        )
    return (RowsError if 0 in axes.values() else ValueError)(message)


def _quoted(keys: Sequence[str]) -> str:
    return listing(map(repr, keys))


def _is_list(value: object) -> TypeGuard[Sequence[object] | np.ndarray]:
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _axes(value: Any) -> int | None:
    """How many it has, judged by its first entry. None if that is not a number."""
    if _is_list(value):
        inner = _axes(value[0]) if len(value) else 0
        return None if inner is None else inner + 1
    if isinstance(value, numbers.Number):
        return 0
    is_text = getattr(getattr(value, "dtype", None), "kind", None) in tuple("OSTUM")
    return len(value.shape) if hasattr(value, "shape") and not is_text else None


def _array(batch: Mapping[str, object], key: str) -> Group:
    value = batch[key]
    if _is_list(value):
        value = list(value)
        # PyTorch collates rows that are lists into a list of columns, which would pass for rows.
        if value and is_instance(value[0], "torch", "Tensor"):
            raise TypeError(
                f"batch[{key!r}] is a list of tensors, which may be its rows or its columns. Have "
                "the data set give arrays of one length, as with_format('torch') does."
            )
    return as_group({key: value}, "batch")[key]
