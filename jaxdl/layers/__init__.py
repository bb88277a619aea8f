"""Layers: frozen dataclasses of options, with pure `init` and `apply`."""

from jaxdl.layers.attention import CrossAttention, SelfAttention
from jaxdl.layers.base import Context, Layer, Result
from jaxdl.layers.convolution import (
    Conv1D,
    Conv1DTranspose,
    Conv2D,
    Conv2DTranspose,
    Conv3D,
    DepthwiseConv2D,
    SeparableConv2D,
)
from jaxdl.layers.core import Activation, Dense, Dropout, PReLU
from jaxdl.layers.embedding import Embedding, PositionEmbedding
from jaxdl.layers.equinox_modules import Equinox
from jaxdl.layers.flax_modules import Flax
from jaxdl.layers.images import Cropping2D, Upsampling2D, ZeroPadding2D
from jaxdl.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxdl.layers.outputs import Loss, Output
from jaxdl.layers.pooling import (
    AvgPool1D,
    AvgPool2D,
    AvgPool3D,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
)
from jaxdl.layers.pretrainable import AutoEncoder, VariationalAutoencoder
from jaxdl.layers.recurrent import GRU, LSTM, Bidirectional, SimpleRNN
from jaxdl.layers.sequences import LastTimeStep, RepeatOverTime
from jaxdl.layers.shapes import Flatten, Merge, Reshape, Stack, Subset, Unstack
from jaxdl.layers.tokens import ClassToken, FirstTimeStep
from jaxdl.layers.vertices import ElementWise, L2Distance, L2Normalize, Lambda, Scale, Shared, Shift

__all__ = [
    "GRU",
    "LSTM",
    "Activation",
    "AutoEncoder",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "BatchNorm",
    "Bidirectional",
    "ClassToken",
    "Context",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Cropping2D",
    "CrossAttention",
    "Dense",
    "DepthwiseConv2D",
    "Dropout",
    "ElementWise",
    "Embedding",
    "Equinox",
    "FirstTimeStep",
    "Flatten",
    "Flax",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "L2Distance",
    "L2Normalize",
    "Lambda",
    "LastTimeStep",
    "Layer",
    "LayerNorm",
    "Loss",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "Merge",
    "Output",
    "PReLU",
    "PositionEmbedding",
    "RMSNorm",
    "RepeatOverTime",
    "Reshape",
    "Result",
    "Scale",
    "SelfAttention",
    "SeparableConv2D",
    "Shared",
    "Shift",
    "SimpleRNN",
    "Stack",
    "Subset",
    "Unstack",
    "Upsampling2D",
    "VariationalAutoencoder",
    "ZeroPadding2D",
]
