"""Layers."""

from dpt.nn import functional, initializer
from dpt.nn._spatial_layers import *  # noqa: F403
from dpt.nn.attention import MultiHeadAttention
from dpt.nn.clip import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from dpt.nn.containers import LayerDict, LayerList, ParameterList, Sequential
from dpt.nn.dense import Flatten, Identity, Linear
from dpt.nn.dropout import Dropout
from dpt.nn.embedding import Embedding
from dpt.nn.layer import Layer
from dpt.nn.layer_norms import LayerNorm, RMSNorm
from dpt.nn.normalization import BatchNorm1D
from dpt.nn.stateless import (
    ELU,
    GELU,
    SELU,
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    L1Loss,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    MSELoss,
    ReLU,
    ReLU6,
    Sigmoid,
    Silu,
    SmoothL1Loss,
    Softmax,
    Softplus,
    Softsign,
    Swish,
    Tanh,
)
from dpt.nn.transformer import TransformerEncoder, TransformerEncoderLayer

__all__ = [
    "ELU",
    "GELU",
    "SELU",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1D",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Identity",
    "L1Loss",
    "Layer",
    "LayerDict",
    "LayerList",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "MSELoss",
    "Mish",
    "MultiHeadAttention",
    "ParameterList",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Sequential",
    "Sigmoid",
    "Silu",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Softsign",
    "Swish",
    "Tanh",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "functional",
    "initializer",
]
