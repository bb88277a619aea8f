"""Data sets and batches, and the Vectorizer, which makes them from tables."""

from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.tables import Table
from jaxdl.data.vectorizing.buckets import Bucketize
from jaxdl.data.vectorizing.categorical import Classes, Index, OneHot
from jaxdl.data.vectorizing.hashed import Cross, Hash
from jaxdl.data.vectorizing.numeric import Log, PassThrough, Standardize
from jaxdl.data.vectorizing.tags import Tags
from jaxdl.data.vectorizing.times import DatePart
from jaxdl.data.vectorizing.unseen import UnseenValues, UnseenValuesWarning
from jaxdl.data.vectorizing.vectorizer import Vectorizer
from jaxdl.data.vectorizing.windows import Window

__all__ = [
    "Bucketize",
    "Classes",
    "Cross",
    "DatePart",
    "Hash",
    "Index",
    "Log",
    "MultiDataSet",
    "OneHot",
    "PassThrough",
    "Standardize",
    "Table",
    "Tags",
    "UnseenValues",
    "UnseenValuesWarning",
    "Vectorizer",
    "Window",
]
