"""jaxdl: a functional neural network engine on JAX."""

from jaxdl import data, gradcheck, kernels, layers, losses, parallel, stats
from jaxdl.data.dataset import MultiDataSet
from jaxdl.metrics import Evaluation
from jaxdl.network.graph import Graph, Sequential
from jaxdl.network.wiring import GraphError
from jaxdl.training.evaluation import evaluate
from jaxdl.training.fitting import FitResult, fit
from jaxdl.training.prediction import predict
from jaxdl.training.pretraining import pretrain
from jaxdl.training.reports import NonFiniteError
from jaxdl.training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "Evaluation",
    "FitResult",
    "Graph",
    "GraphError",
    "MultiDataSet",
    "NonFiniteError",
    "Sequential",
    "Trainer",
    "data",
    "evaluate",
    "fit",
    "gradcheck",
    "kernels",
    "layers",
    "losses",
    "parallel",
    "predict",
    "pretrain",
    "stats",
]
