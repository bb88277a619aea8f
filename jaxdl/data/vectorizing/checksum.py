"""A checksum of all that decides which arrays a fitted Vectorizer makes of a row.

Checkpoints store it, so what goes into it must stay as it is.
"""

import dataclasses
import math
from typing import Any

from jaxdl._util import formats
from jaxdl.data.vectorizing.categorical import Vocabulary
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.groups import Group, Learnt
from jaxdl.data.vectorizing.numeric import Standardization
from jaxdl.data.vectorizing.schema import Schema

# These options only choose the vocabulary, or say what to warn of.
_NOT_DECIDING = ("min_count", "max_size", "names", "unseen")
# Irrational, so that no round mean lies on the edge between two steps.
_STEPS_PER_STD = 10_000 * math.pi


def encoding_checksum(schema: Schema, learnt: Learnt) -> str:
    def describe(group: Group) -> list[Any]:
        return [group.listed, *(_describe(encoder, learnt[encoder]) for encoder in group.encoders)]

    sections = (schema.inputs, schema.labels, schema.weights)
    return formats.checksum([{name: describe(g) for name, g in s.items()} for s in sections])


def _describe(encoder: Encoder, learnt: Vocabulary | Standardization | None) -> list[Any]:
    """Defaults are left out, so that an option that is added later changes no checksum."""
    options = {
        field.name: value
        for field in dataclasses.fields(encoder)
        if field.name not in _NOT_DECIDING
        and (value := getattr(encoder, field.name)) != field.default
    }
    facts = _coarse(learnt) if isinstance(learnt, Standardization) else learnt and learnt.values
    return [type(encoder).__name__, options, facts]


def _coarse(scale: Standardization) -> tuple[int, int]:
    """In steps far larger than the rounding of sums, which depends on the order of the rows."""
    log_std = round(math.log(scale.std) * _STEPS_PER_STD)
    return log_std, round(scale.mean / math.exp(log_std / _STEPS_PER_STD) * _STEPS_PER_STD)
