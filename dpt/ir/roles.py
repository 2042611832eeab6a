"""What values and state are for. Decisions follow these marks, never a name or a message."""

import enum


class Role(enum.Enum):
    GRADIENT = enum.auto()
    """Of a parameter."""
    GRADIENT_TERMS = enum.auto()
    """A term of a parameter's gradient for each shard, which keeps its own."""
    OPTIMIZER_STATE = enum.auto()
    """In its parameter's shape, as a moment is, so workers can each keep a share."""
    HYPERPARAMETER = enum.auto()
    RANDOM_STATE = enum.auto()
