"""Data sets and batches, and the Vectorizer, which makes them from tables."""

from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.tables import Table
from jaxdl.data.vectorizing.categorical import Classes, Hash, Index, OneHot
from jaxdl.data.vectorizing.numeric import DatePart, PassThrough, Standardize
from jaxdl.data.vectorizing.unseen import UnseenValues, UnseenValuesWarning
from jaxdl.data.vectorizing.vectorizer import Vectorizer

__all__ = [
    "Classes",
    "DatePart",
    "Hash",
    "Index",
    "MultiDataSet",
    "OneHot",
    "PassThrough",
    "Standardize",
    "Table",
    "UnseenValues",
    "UnseenValuesWarning",
    "Vectorizer",
]
