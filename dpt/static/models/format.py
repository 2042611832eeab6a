"""What a saved model consists of, and its limits. docs/inference.md specifies it."""

from typing import Any, NamedTuple

import numpy as np

from dpt.ir.op import Op

FORMAT, VERSION = "dpt-inference-model", 2
"""Version 2 adds bodies. A model without one is saved as version 1, which older releases read."""
DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64"),
)

MOST_PROGRAM_BYTES = 16 * 2**20
MOST_WEIGHT_BYTES = 64 * 2**30
MOST_ENTRIES = 50_000
MOST_AXES = 32
MOST_NAME_LENGTH = 256
MOST_TERMS = 1_000_000
MOST_ATTRIBUTE_DEPTH = 128
MOST_BODY_DEPTH = 16
MEMORY_LIMIT = 8 * 2**30

# No program that can be saved has these, so they are free to change between releases.
_INTERNAL_OPS = frozenset(
    {"bag", "unbag", "distinct", "rank", "put_rows", "add_product", "affine", "terms"}
    | {"dropped_attention", "dropped_attention_gradient"}
    | {"ragged_attention", "ragged_attention_gradient"}
    | {"put_along", *(f"wrapping_{verb}_along" for verb in ("take", "add", "max", "multiply"))}
)


class ModelError(ValueError):
    """A model cannot be saved, or its files cannot be used."""


class Saved(NamedTuple):
    document: dict[str, Any]
    """The program, as JSON holds it."""
    weights: dict[str, np.ndarray]


def can_be_saved(op: Op) -> bool:
    return bool(op.infer and op.kernel) and op.name not in _INTERNAL_OPS
