"""jaxdl: a functional neural network engine on JAX."""

import importlib

from jaxdl import (
    data,
    gradcheck,
    kernels,
    layers,
    listeners,
    losses,
    metrics,
    parallel,
    spark,
    stats,
)
from jaxdl._util.formats import FormatError
from jaxdl.data.dataset import MultiDataSet
from jaxdl.fitting.fit import FitResult, fit
from jaxdl.fitting.pretraining import pretrain
from jaxdl.fitting.reports import NonFiniteError
from jaxdl.inference.evaluation import evaluate
from jaxdl.inference.generation import generate
from jaxdl.inference.prediction import predict
from jaxdl.metrics import Evaluation
from jaxdl.network.graph import Graph, Sequential
from jaxdl.network.weights import load_weights
from jaxdl.network.wiring import GraphError
from jaxdl.pretrained.loading import from_pretrained
from jaxdl.storage.checkpoints import Checkpoints
from jaxdl.storage.exporting import export
from jaxdl.storage.models import Model, load, save
from jaxdl.storage.onnx.exporting import export_onnx
from jaxdl.training.trainer import Trainer

__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    """`jaxdl.sklearn` needs an extra, so it is imported when it is first named."""
    if name != "sklearn":
        raise AttributeError(f"module 'jaxdl' has no attribute {name!r}")
    return importlib.import_module("jaxdl.sklearn")


__all__ = [
    "Checkpoints",
    "Evaluation",
    "FitResult",
    "FormatError",
    "Graph",
    "GraphError",
    "Model",
    "MultiDataSet",
    "NonFiniteError",
    "Sequential",
    "Trainer",
    "data",
    "evaluate",
    "export",
    "export_onnx",
    "fit",
    "from_pretrained",
    "generate",
    "gradcheck",
    "kernels",
    "layers",
    "listeners",
    "load",
    "load_weights",
    "losses",
    "metrics",
    "parallel",
    "predict",
    "pretrain",
    "save",
    "spark",
    "stats",
]
