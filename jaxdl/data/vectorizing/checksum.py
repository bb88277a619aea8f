"""A checksum of all that decides which arrays a fitted Vectorizer makes of a row.

Checkpoints store it, so what goes into it must stay as it is.
"""

import math

from jaxdl._util import formats
from jaxdl.data.vectorizing.encoder import Encoder, chosen_options, options_of
from jaxdl.data.vectorizing.groups import Group, Learnt
from jaxdl.data.vectorizing.numeric import Standardization
from jaxdl.data.vectorizing.schema import Schema
from jaxdl.data.vectorizing.times import Calendar
from jaxdl.data.vectorizing.vocabulary import Vocabulary

# These options only choose the vocabulary, or say what to warn of.
_NOT_DECIDING = ("min_count", "max_size", "names", "unseen")
# Irrational, so that no round mean lies on the edge between two steps.
_STEPS_PER_STD = 10_000 * math.pi


def encoding_checksum(schema: Schema, learnt: Learnt) -> str:
    def describe(group: Group) -> list[object]:
        return [group.listed, *(_describe(encoder, learnt[encoder]) for encoder in group.encoders)]

    sections = (schema.inputs, schema.labels, schema.weights)
    return formats.checksum([{name: describe(g) for name, g in s.items()} for s in sections])


def _describe(encoder: Encoder, learnt: object) -> list[object]:
    """Defaults are left out, so that an option that is added later changes no checksum."""
    options = {
        name: value
        for name, value in chosen_options(encoder).items()
        if name not in _NOT_DECIDING and (name, value) != ("fold", False)
    }
    facts: object = learnt and options_of(learnt)
    if isinstance(learnt, Vocabulary):
        facts = [*learnt.values, *learnt.earlier, *[learnt.longest] * bool(learnt.longest)]
    elif isinstance(learnt, Standardization | Calendar):  # a date's format is only its spelling
        is_scaled = isinstance(learnt, Standardization) or options.get("part") == "year"
        facts = _coarse(learnt) if is_scaled else None
    return [type(encoder).__name__, options, facts]


def _coarse(scale: Standardization | Calendar) -> tuple[int, int]:
    """In steps far larger than the rounding of sums, which depends on the order of the rows."""
    log_std = round(math.log(scale.std) * _STEPS_PER_STD)
    return log_std, round(scale.mean / math.exp(log_std / _STEPS_PER_STD) * _STEPS_PER_STD)
