"""jaxdl: a functional neural network engine on JAX."""

from jaxdl import data, gradcheck, kernels, layers, listeners, losses, parallel, spark, stats
from jaxdl.data.dataset import MultiDataSet
from jaxdl.formats import FormatError
from jaxdl.metrics import Evaluation
from jaxdl.network.graph import Graph, Sequential
from jaxdl.network.weights import load_weights
from jaxdl.network.wiring import GraphError
from jaxdl.training.checkpoints import Checkpoints
from jaxdl.training.evaluation import evaluate
from jaxdl.training.exporting import export
from jaxdl.training.fitting import FitResult, fit
from jaxdl.training.prediction import predict
from jaxdl.training.pretraining import pretrain
from jaxdl.training.reports import NonFiniteError
from jaxdl.training.saving import Model, load, save
from jaxdl.training.trainer import Trainer

__version__ = "0.1.0"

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
    "fit",
    "gradcheck",
    "kernels",
    "layers",
    "listeners",
    "load",
    "load_weights",
    "losses",
    "parallel",
    "predict",
    "pretrain",
    "save",
    "spark",
    "stats",
]
