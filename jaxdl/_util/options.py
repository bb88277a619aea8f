"""Checks of options that are whole numbers."""

import numbers
from typing import TypeGuard


def is_int(value: object) -> TypeGuard[int]:
    """NumPy's integers count, and booleans do not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_count(name: str, count: object) -> None:
    """Raises unless it is a positive int."""
    if not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"{name} must be a positive int, got {count!r}.")


def check_counts(**counts: object) -> None:
    """Raises unless each is None or a positive int."""
    for name, count in counts.items():
        if count is not None:
            check_count(name, count)
