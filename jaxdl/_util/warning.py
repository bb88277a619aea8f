"""Warnings that point at the user's own line."""

import inspect
import warnings

# While a function is traced, these lie between jaxdl and its caller.
_LIBRARIES = ("jaxdl.", "jax.", "flax.", "equinox.", "contextlib")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Attributed to the nearest caller outside jaxdl."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
