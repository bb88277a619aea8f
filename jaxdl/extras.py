"""Imports optional dependencies when they are first needed."""

import importlib
from typing import Any


def require(module_name: str, extra: str) -> Any:
    """The module, or an ImportError that says how to install it."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, from jaxdl's extra {extra!r}. "
            f'In a clone of jaxdl run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
