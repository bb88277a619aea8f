"""Whether a network runs code of the user's, which may read things that change."""

import dataclasses
import functools

import numpy as np

from jaxdl.network.plan import Plan


@functools.lru_cache(maxsize=64)
def has_user_code(plan: Plan) -> bool:
    return not all(_is_plain(step.layer) for step in plan.steps)


def _is_plain(value: object) -> bool:
    """True for plain values, and for jaxdl's own layers and losses that hold nothing else."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jaxdl."):
        return all(_is_plain(getattr(value, field.name)) for field in dataclasses.fields(value))
    return value is None or isinstance(value, str | int | float | np.generic | np.dtype)
