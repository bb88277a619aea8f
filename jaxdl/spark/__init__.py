"""Training, prediction and evaluation on a Spark DataFrame, whose rows never come to the driver."""

from jaxdl.spark.evaluation import evaluate
from jaxdl.spark.fitting import fit
from jaxdl.spark.prediction import predict

__all__ = ["evaluate", "fit", "predict"]
