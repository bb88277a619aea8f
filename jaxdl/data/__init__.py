"""Data sets and batches."""

from jaxdl.data.dataset import MultiDataSet

__all__ = ["MultiDataSet"]
