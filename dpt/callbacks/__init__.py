"""Code that `Model.fit`, `evaluate` and `predict` call as they go."""

from dpt.callbacks.base import Callback
from dpt.callbacks.checkpoints import ModelCheckpoint
from dpt.callbacks.plateaus import EarlyStopping, ReduceLROnPlateau
from dpt.callbacks.progress import ProgBarLogger
from dpt.callbacks.schedules import LRScheduler
from dpt.callbacks.tensorboard import TensorBoard

__all__ = [
    "Callback",
    "EarlyStopping",
    "LRScheduler",
    "ModelCheckpoint",
    "ProgBarLogger",
    "ReduceLROnPlateau",
    "TensorBoard",
]
