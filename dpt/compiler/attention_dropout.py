"""Joins attention to its dropout, so that no factor is ever stored for a query and a key."""

from collections.abc import Mapping
from typing import Any

from dpt.compiler.specialize import prune
from dpt.ir.dims import product
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import CONSTANT
from dpt.ops.attention import ATTENTION, ATTENTION_GRADIENT, score_shape
from dpt.ops.casting import COPY
from dpt.ops.dropped_attention import DROPPED_ATTENTION, DROPPED_ATTENTION_GRADIENT
from dpt.tensor import dtypes

_JOINED = {ATTENTION: DROPPED_ATTENTION, ATTENTION_GRADIENT: DROPPED_ATTENTION_GRADIENT}

# A tuple is an op and its inputs, a number is that constant, and a name stands for any value.
_INDEX = ("add", "starts", ("multiply", ("iota",), 1))
_NOISE = ("cast", ("divide", ("floor", ("multiply", ("random", "key", _INDEX), 2**24)), 2**24))
_KEPT = ("greater_equal", _NOISE, "limit")
_FACTORS = ("dropout", ("multiply", ("broadcast_to", 1), "scale"), _KEPT, "limit")


def join_attention_dropout(program: Program) -> Program:
    producers = program.producers()

    def joined(operation: Operation) -> Operation:
        found: dict[str, Any] = {}
        if operation.op not in _JOINED or not _matches(
            operation.inputs[-1], _FACTORS, producers, found
        ):
            return operation
        *sequences, bias, factors = operation.inputs
        *queries, keys = scores = score_shape(*(x.shape for x in sequences[-3:]))
        starts, key, limit, scale = (found[name] for name in ("starts", "key", "limit", "scale"))
        if not (
            (factors.shape, starts.shape, found["iota"].shape) == (scores, (*queries, 1), (keys,))
            and factors.dtype == limit.dtype == dtypes.float32
            and all(product(x.shape) == 1 for x in (key, limit, scale))
        ):
            return operation
        inputs = *sequences, bias, starts, key, limit, scale
        return operation.replace(op=_JOINED[operation.op], inputs=inputs)

    return prune(Program(map(joined, program))) if program.of(ATTENTION) else program


def _matches(
    value: Value, pattern: Any, producers: Mapping[Value, Operation], found: dict[str, Value]
) -> bool:
    """`found` gains the value for each name in the pattern, those of its ops included."""
    if isinstance(pattern, str):
        return found.setdefault(pattern, value) is value
    while (producer := producers[value]).op is COPY:
        value = producer.inputs[0]
    if not isinstance(pattern, tuple):
        return producer.op is CONSTANT and not value.shape and producer.attrs["value"] == pattern
    name, *inputs = pattern
    found[name] = value
    pairs = zip(producer.inputs, inputs, strict=True)
    return producer.type == name and all(_matches(*pair, producers, found) for pair in pairs)
