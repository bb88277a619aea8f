"""Checks of the options that `fit`, checkpoints and listeners take."""

import numbers


def check_counts(**counts: object) -> None:
    """Raises unless each is None or a positive int."""
    for name, count in counts.items():
        if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
            raise ValueError(f"{name} must be a positive int, got {count!r}.")
