"""MultiDataSet: features, labels, masks and weights that share their rows."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util.types import Array, ArrayLike
from jaxdl.data import positions, sequences, sparse
from jaxdl.data.matching import Group, GroupLike, RowsError, as_group, members

_FIELDS = ("features", "labels", "feature_masks", "label_masks", "weights", "row_mask")
_KEYS = tuple(map(jax.tree_util.GetAttrKey, _FIELDS))
Seed: TypeAlias = (
    int | np.integer | Sequence[int] | np.random.SeedSequence | np.random.Generator | None
)
# An array of (time, ...) for each row, or a dict of such lists by name.
Sequences: TypeAlias = Iterable[ArrayLike] | Mapping[str, Iterable[ArrayLike] | ArrayLike]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MultiDataSet:
    """Rows of data, as a pytree. A batch is one too.

    Each field but `row_mask` is an array, a list (matched to the network's inputs or outputs by
    position) or a dict (by name). Features and labels may be SciPy's sparse arrays, which are kept
    as CSR and made dense a batch at a time.

    Attributes:
      features: what the network reads.
      labels: what its outputs are compared with.
      feature_masks: boolean, (batch,) or (batch, time); False marks what is absent.
      label_masks: the same, or for pixels such as (batch, height, width). One defaults to the mask
        that reaches its output.
      weights: in the shapes of label masks. A single array serves every output.
      row_mask: boolean, (batch,); False marks rows that are only padding.

    Example:
      >>> data = MultiDataSet({"x": np.ones((5, 3), "float32")}, np.arange(5, dtype="int32"))
      >>> data[:2]
      MultiDataSet(features['x']=float32[2, 3], labels=int32[2])
      >>> [batch.row_mask.tolist() for batch in data.batches(3)]
      [[True, True, True], [True, True, False]]
    """

    features: Group
    labels: Group = None
    _: dataclasses.KW_ONLY
    feature_masks: Group = None
    label_masks: Group = None
    weights: Group = None
    row_mask: Group = None

    def __post_init__(self) -> None:
        positions.check_rows(vars(self))
        for field in _FIELDS:
            group = as_group(getattr(self, field), field)
            if "mask" in field:
                group = jax.tree.map(lambda mask, field=field: _as_mask(mask, field), group)
            object.__setattr__(self, field, group)
        if not members(self.features, "features"):
            raise ValueError("A MultiDataSet needs features.")
        arrays = self._arrays()
        if len({array.shape[0] for array in arrays.values()}) > 1:
            counts = ", ".join(f"{name} has {array.shape[0]}" for name, array in arrays.items())
            raise RowsError(
                f"All arrays must have the same number of rows, but {counts}. If a list holds "
                "sequences and not separate inputs, use MultiDataSet.from_sequences."
            )
        for name, array in arrays.items():
            limit = 1 if name == "row_mask" else 2
            if name.startswith(("feature_masks", "row_mask")) and len(array.shape) > limit:
                shapes = "(batch,)" if limit == 1 else "(batch,) or (batch, time)"
                raise ValueError(f"{name} must have shape {shapes}, got {array.shape}.")

    def _arrays(self) -> dict[str, Array]:
        return {
            name: array
            for field in _FIELDS
            for name, array in members(getattr(self, field), field).items()
        }

    def __len__(self) -> int:
        return jax.tree.leaves(self.features)[0].shape[0]

    def __repr__(self) -> str:
        parts = (
            f"{name}={a.dtype}{list(a.shape)}" if hasattr(a, "dtype") else f"{name}={a!r}"
            for name, a in self._arrays().items()
        )
        return f"MultiDataSet({', '.join(parts)})"

    def __getitem__(self, rows: int | slice | ArrayLike) -> "MultiDataSet":
        """The rows that an int, a slice, indices or a boolean array selects."""
        if not isinstance(rows, slice | jax.core.Tracer):
            rows = np.atleast_1d(rows)
            rows = np.arange(len(self))[rows] if rows.size else slice(0)  # JAX would clamp
        return jax.tree.map(lambda array: array[rows], self)

    def __iter__(self) -> Iterator["MultiDataSet"]:
        raise TypeError("A MultiDataSet is not iterable; loop over its .batches(batch_size).")

    def replace(self, **fields: Group) -> "MultiDataSet":
        """A copy with some fields changed, as an `augment` function returns."""
        return dataclasses.replace(self, **fields)

    def split(
        self, fraction: float, *, seed: int | None = None
    ) -> tuple["MultiDataSet", "MultiDataSet"]:
        """The first `fraction` of the rows and the rest, shuffled first if `seed` is given."""
        cut = round(fraction * len(self))
        if not 0 < cut < len(self):
            raise ValueError(
                f"A fraction of {fraction} splits {len(self)} rows so that one part is empty; "
                "it must lie between 0 and 1."
            )
        if seed is None:
            return self[:cut], self[cut:]
        order = np.random.default_rng(seed).permutation(len(self))
        return self[order[:cut]], self[order[cut:]]

    def pad(self, rows: int) -> "MultiDataSet":
        """This data grown to `rows` rows, with a `row_mask` that marks the padding."""
        count = len(self)
        if not 0 < count <= rows:
            raise ValueError(f"Cannot pad {count} rows to {rows}.")
        # Copies of a real row are safe to compute on, even for code that ignores the mask.
        padded = self if rows == count else self[np.minimum(np.arange(rows), count - 1)]
        real = np.arange(rows) < count
        mask = real if padded.row_mask is None else real & padded.row_mask
        return _unchecked(None, (*_fields(padded)[0][:-1], mask))

    def batches(
        self, batch_size: int, *, seed: Seed = None, start: int = 0
    ) -> Iterator["MultiDataSet"]:
        """Batches of one shape, the last padded and masked; shuffled if `seed` is given.

        `start` skips that many batches.
        """
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}.")
        count = len(self)
        order = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)
        arrays, structure = jax.tree.flatten(sparse.on_host(self))
        for first in range(start * batch_size, count, batch_size):
            rows = order[first : first + batch_size]
            batch = sparse.dense(jax.tree.unflatten(structure, [array[rows] for array in arrays]))
            # Full batches get a mask too, or the last one would be compiled anew.
            yield batch.pad(batch_size) if count % batch_size else batch

    @classmethod
    def concatenate(cls, parts: Iterable["MultiDataSet"]) -> "MultiDataSet":
        """All rows, in order. Sequences are padded to the longest, and masked."""
        parts = list(parts)
        if not parts:
            raise ValueError("There is nothing to concatenate.")

        def field(name: str) -> list[Group]:
            return [getattr(part, name) for part in parts]

        counts = [len(part) for part in parts]
        features, feature_masks = sequences.join(
            field("features"), field("feature_masks"), "features", [None] * len(parts)
        )
        labels, label_masks = sequences.join(
            field("labels"), field("label_masks"), "labels", field("feature_masks")
        )
        return cls(
            features,
            labels,
            feature_masks=feature_masks,
            label_masks=label_masks,
            weights=sequences.join_optional(field("weights"), counts, np.float32),
            row_mask=sequences.join_optional(field("row_mask"), counts, bool),
        )

    @classmethod
    def from_sequences(
        cls,
        features: Sequences,
        labels: Sequences | None = None,
        *,
        weights: GroupLike = None,
        length: int | None = None,
    ) -> "MultiDataSet":
        """Pads sequences at the end to the longest, or to `length`, and masks the padding.

        `features` is a list with one (time, ...) array per row, or a dict of such lists; a dict's
        member that is already one array is kept as it is. Labels are padded in the same way if
        they are a list of sequences as long as the features', or of unequal lengths.
        """
        padded, feature_masks = sequences.pad_group(features, length, "features")
        labels, label_masks = sequences.pad_group(labels, length, "labels", like=feature_masks)
        return cls(
            padded, labels, feature_masks=feature_masks, label_masks=label_masks, weights=weights
        )


def _as_mask(mask: Array, what: str) -> Array:
    if mask.dtype == bool:
        return mask
    if isinstance(mask, jax.core.Tracer):
        return mask.astype(jnp.bool_)
    values = np.asarray(mask)
    other = values[(values != 0) & (values != 1)]
    if other.size:
        raise ValueError(
            f"{what} must be boolean, or 0 and 1, but holds {other[0]}. Use weights= for weights."
        )
    return values.astype(bool)


def _fields(data: MultiDataSet) -> tuple[tuple[Group, ...], None]:
    fields = vars(data)
    return tuple(fields[name] for name in _FIELDS), None


def _unchecked(_: None, children: Iterable[Group]) -> MultiDataSet:
    """JAX rebuilds pytrees around all kinds of leaves, so this must not validate them."""
    data = object.__new__(MultiDataSet)
    vars(data).update(zip(_FIELDS, children, strict=True))
    return data


jax.tree_util.register_pytree_with_keys(
    MultiDataSet,
    lambda data: (tuple(zip(_KEYS, _fields(data)[0], strict=True)), None),
    _unchecked,
    _fields,
)


def as_dataset(data: object) -> MultiDataSet:
    """A MultiDataSet from itself or from `(features, labels)`."""
    if isinstance(data, MultiDataSet):
        return data
    if isinstance(data, tuple | list) and len(data) == 2:
        return MultiDataSet(*data)
    raise TypeError(
        f"Expected a MultiDataSet or a pair (features, labels), got {type(data).__name__}."
        + " Weights go in as MultiDataSet(x, y, weights=w)." * isinstance(data, tuple | list)
    )
