"""Strategies that share a training step between devices, and their parts."""

from jaxdl.parallel.averaging import ParameterAveraging
from jaxdl.parallel.exchange import Codec
from jaxdl.parallel.figures import SharingFigures
from jaxdl.parallel.messages import Message, decode, encode
from jaxdl.parallel.processes import initialize
from jaxdl.parallel.sharded import Sharded
from jaxdl.parallel.sharing import lookahead, sharing_figures, threshold_sharing
from jaxdl.parallel.strategy import AllReduce
from jaxdl.parallel.threshold_strategy import ThresholdSharing
from jaxdl.parallel.thresholds import (
    Adaptive,
    Clipping,
    Quantile,
    TargetSparsity,
    ThresholdAlgorithm,
    ThresholdContext,
    average_threshold,
)

__all__ = [
    "Adaptive",
    "AllReduce",
    "Clipping",
    "Codec",
    "Message",
    "ParameterAveraging",
    "Quantile",
    "Sharded",
    "SharingFigures",
    "TargetSparsity",
    "ThresholdAlgorithm",
    "ThresholdContext",
    "ThresholdSharing",
    "average_threshold",
    "decode",
    "encode",
    "initialize",
    "lookahead",
    "sharing_figures",
    "threshold_sharing",
]
