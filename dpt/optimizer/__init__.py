"""Optimizers. After a step, every worker holds the same weights, bit for bit."""

from dpt.optimizer import lr
from dpt.optimizer.adadelta import Adadelta
from dpt.optimizer.adagrad import Adagrad
from dpt.optimizer.adam import Adam, AdamW
from dpt.optimizer.adamax import Adamax
from dpt.optimizer.lamb import Lamb
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.rmsprop import RMSProp
from dpt.optimizer.sgd import SGD, Momentum

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Momentum",
    "Optimizer",
    "RMSProp",
    "lr",
]
