"""Branches and loops, and the sequences of tensors that loops build."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import dpt
from dpt import Tensor
from dpt.ir.op import DType
from dpt.onnx.importing.converters.shapes import parts_of
from dpt.onnx.importing.converters.table import Context, Known, Raw, convert_all, converts
from dpt.onnx.importing.graph import Graph
from dpt.onnx.importing.limits import MOST_STEPS
from dpt.onnx.importing.values import Value, as_known, as_tensor, bytes_in, fixed, one, sizes
from dpt.tensor.mode import mode


@converts("If", folds=False)
def branch(
    condition: Known, *, then_branch: Graph, else_branch: Graph, context: Context
) -> tuple[Value, ...]:
    is_true = fixed(one(condition), "the size that it tests")
    return tuple(context.run(then_branch if is_true else else_branch, []))


@converts("Loop", folds=False)
def loop(
    trips: Known = None, condition: Raw = None, *carried: Raw, body: Graph, context: Context
) -> tuple[Value, ...]:
    """A Python loop, so a program holds its body once for each turn."""
    count, turns = len(carried), []
    going = np.array(True) if condition is None else condition
    with mode.using(bytes_left=mode.bytes_left):
        for turn in itertools.count() if trips is None else range(fixed(one(trips), "the count")):
            if condition is not None and not fixed(one(as_known(going)), "the condition"):
                break
            _check_length(turn + 1)
            going, *results = context.run(body, [np.array(turn, np.int64), going, *carried])
            carried = tuple(results[:count])
            turns.append(results[count:])
            mode.bytes_left -= bytes_in(results[count:])
    if not turns and len(body.outputs) > 1 + count:
        raise ValueError("with no turns, the shapes of its stacked outputs are unknown")
    return *carried, *(dpt.stack(as_tensor(list(ys))) for ys in zip(*turns, strict=True))


@converts("Scan", folds=False)
def scan(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    context: Context,
) -> tuple[Tensor, ...]:
    if context.opset < 9 or not 0 < num_scan_inputs <= len(inputs):
        raise ValueError("dpt implements it from opset 9 on, for at least one sequence")
    count = len(inputs) - num_scan_inputs

    def step(carried: list[Tensor], xs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = as_tensor(context.run(body, [*carried, *xs]))
        return results[:count], results[count:]

    def each(xs: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]) -> Any:
        return zip(xs, axes or [0] * len(xs), directions or [0] * len(xs), strict=True)

    sequences = [
        dpt.moveaxis(dpt.flip(x, axis) if is_reversed else x, axis, 0)
        for x, axis, is_reversed in each(inputs[count:], scan_input_axes, scan_input_directions)
    ]
    last, stacks = dpt.scan(step, list(inputs[:count]), sequences)
    return *last, *(
        dpt.moveaxis(dpt.flip(y, 0) if is_reversed else y, 0, axis)
        for y, axis, is_reversed in each(stacks, scan_output_axes, scan_output_directions)
    )


def _check_length(length: int) -> None:
    if length > MOST_STEPS:
        raise ValueError(f"a loop or a sequence may have at most {MOST_STEPS:,} steps")


def _listed(sequence: Value) -> list[Value]:
    if not isinstance(sequence, list):
        raise TypeError("a tensor stands where a sequence belongs")
    return list(sequence)


@converts("SequenceEmpty")
def empty_sequence(*, dtype: DType | None = None) -> list[Value]:
    return []


@converts("SequenceAt")
def element(sequence: Raw, position: Known) -> Value:
    return _listed(sequence)[one(position)]


@converts("SequenceInsert")
def insert(sequence: Raw, x: Tensor, position: Known = None) -> list[Value]:
    longer = _listed(sequence)
    _check_length(len(longer) + 1)
    longer.insert(len(longer) if position is None else one(position), x)
    return longer


@converts("SequenceErase")
def erase(sequence: Raw, position: Known = None) -> list[Value]:
    shorter = _listed(sequence)
    del shorter[-1 if position is None else one(position)]
    return shorter


@converts("SplitToSequence", folds=False)
def split_to_sequence(x: Tensor, split: Known = None, *, axis: int, keepdims: int) -> list[Tensor]:
    if isinstance(split, list):
        return parts_of(x, split, axis)
    whole, rest = divmod(fixed(x.dims[axis], "the axis's size"), split or 1)
    _check_length(whole)
    parts = dpt.split(x, [split or 1] * whole + [rest] * (rest > 0), axis)
    return parts if keepdims or split else [part.squeeze(axis) for part in parts]


@converts("ConcatFromSequence")
def join(sequence: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return (dpt.stack if new_axis else dpt.concat)(_listed(sequence), axis)


convert_all(
    {
        "SequenceConstruct": lambda *tensors: list(tensors),
        "SequenceLength": lambda sequence: sizes(len(_listed(sequence))),
    }
)
