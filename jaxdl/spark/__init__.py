"""Training and prediction on a Spark DataFrame, whose rows never come to the driver."""

from jaxdl.spark.fitting import fit
from jaxdl.spark.prediction import predict

__all__ = ["fit", "predict"]
