"""Imports optional dependencies when they are first needed."""

import importlib
from types import ModuleType

# An error names these and not "jaxdl[extra]", so that its command works however jaxdl came here.
PACKAGES = {
    "dataframe": ("pandas",),
    "hub": ("huggingface_hub",),
    "onnx": ("onnx",),
    "sklearn": ("openpyxl", "pyarrow", "scikit-learn"),
    "spark": ("openpyxl", "pandas", "pyarrow", "pyspark"),
    "tables": ("openpyxl", "pyarrow"),
    "tensorboard": ("tensorboardX",),
    "ui": ("plotly",),
}


def require(module_name: str, extra: str) -> ModuleType:
    """The module, or an ImportError that says how to install it."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, from jaxdl's extra {extra!r}. "
            f"Run: pip install {' '.join(PACKAGES[extra])}",
            name=error.name,
        ) from error
