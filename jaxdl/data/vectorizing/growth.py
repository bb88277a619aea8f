"""How a Vectorizer that `extend` made differs from the one that it came from."""

import numpy as np

from jaxdl.data.vectorizing.groups import Group, Learnt
from jaxdl.data.vectorizing.vectorizer import Vectorizer
from jaxdl.data.vectorizing.vocabulary import Vocabulary

_ADVICE = "Pass what model.vectorizer.extend(table) gives; fit would number and scale all anew."


def check_extension(old: Vectorizer, new: object) -> None:
    if not isinstance(new, Vectorizer):
        raise TypeError(f"grow takes a Vectorizer, got {type(new).__name__}. {_ADVICE}")
    if new.schema != old.schema:
        raise ValueError(f"Cannot grow: this Vectorizer has other encoders. {_ADVICE}")
    for encoder, before in old.learnt.items():
        after = new.learnt[encoder]
        if isinstance(before, Vocabulary):
            sizes = encoder.sizes(before)
            same = after.values[: len(before.values)] == before.values
            same &= encoder.sizes(after)[: len(sizes)] == sizes and after.longest == before.longest
        else:
            same = after == before
        if not same:
            raise ValueError(
                f"Cannot grow: this Vectorizer encodes old values of {encoder.column!r} otherwise. "
                + _ADVICE
            )


def sources(group: Group, old: Learnt, new: Learnt) -> np.ndarray | None:
    """For each feature its old place, or -1. For each id its old one, or its column's unknown id.

    None if the group has not grown.
    """
    before, after = group.size(old), group.size(new)
    if before == after:
        return None
    found = np.arange(after)
    if not group.gives_ids:
        return np.where(found < before, found, -1)
    sizes = [encoder.size(new[encoder]) for encoder in group.encoders]
    places = group.places(new)
    places = found.copy() if places is None else places
    unknown = np.empty_like(found)
    unknown[places] = places[np.repeat(np.cumsum(sizes) - sizes, sizes)]
    return np.where(found < before, found, unknown)
