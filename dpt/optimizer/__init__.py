"""Optimizers. After a step, every worker holds the same weights, bit for bit."""

from dpt.optimizer import lr
from dpt.optimizer.adagrad import Adagrad
from dpt.optimizer.adam import Adam, AdamW
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.rmsprop import RMSProp
from dpt.optimizer.sgd import SGD, Momentum

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Momentum", "Optimizer", "RMSProp", "lr"]
