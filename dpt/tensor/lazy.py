"""Elements that are worked out only when they are wanted, and a few rows at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import with_dim
from dpt.ir.op import DType, Op, Type
from dpt.tensor import eager
from dpt.tensor.device import Array, Device, to_host
from dpt.tensor.pending import finished

_BLOCK_ELEMENTS = 2**18
_LONGEST_CHAIN = 100


def row_blocks(shape: tuple[int, ...]) -> list[slice]:
    """Runs of rows that cover the shape, each of which takes little memory."""
    step = max(_BLOCK_ELEMENTS // max(math.prod(shape[1:]), 1), 1)
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


class Lazy:  # no ABC, whose isinstance would slow every eager op
    """An array with at least one axis. It never changes."""

    shape: tuple[int, ...]
    dtype: DType
    depth = 0
    """How many ops lead up to it."""

    def rows(self, span: slice) -> np.ndarray:
        raise NotImplementedError

    def read(self) -> np.ndarray:
        whole = np.empty(self.shape, self.dtype)
        for block in row_blocks(self.shape):
            whole[block] = self.rows(block)
        return whole

    def __deepcopy__(self, memo: dict[int, Any]) -> "Lazy":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.read(),)


class LazyRows(Lazy):
    """Rows that a function supplies, as from a file."""

    def __init__(
        self, shape: Sequence[int], dtype: DType, read_rows: Callable[[slice], np.ndarray]
    ) -> None:
        self.shape, self.dtype, self._read_rows = tuple(shape), dtype, read_rows

    def rows(self, span: slice) -> np.ndarray:
        return self._read_rows(span)


class LazyResult(Lazy):
    """That of an op, each of whose rows follows from the same row of some of its inputs."""

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Array | Lazy],
        are_cut: Sequence[bool],
        attrs: dict[str, Any],
        kind: Type,
        device: Device,
    ) -> None:
        self.shape, self.dtype = kind  # type: ignore[assignment]
        self.depth = 1 + max(x.depth if isinstance(x, Lazy) else 0 for x in inputs)
        self._op, self._attrs, self._device = op, attrs, device
        self._inputs = list(zip(inputs, are_cut, strict=True))

    def rows(self, span: slice) -> np.ndarray:
        return to_host(finished(self._computed(span, {})))

    def _computed(self, span: slice, known: dict[Lazy, Array]) -> Array:
        def operand(x: Array | Lazy, is_cut: bool) -> Array:
            if not isinstance(x, Lazy):
                return x[span] if is_cut else x
            if x not in known:
                known[x] = x._computed(span, known) if isinstance(x, LazyResult) else x.rows(span)
            return known[x]

        attrs, device = self._attrs, self._device
        kind = Type(with_dim(self.shape, 0, span.stop - span.start), self.dtype)
        if "shape" in attrs:
            attrs = {**attrs, "shape": kind.shape}
        operands = [device.take(finished(operand(*pair))) for pair in self._inputs]
        return eager.run(device, self._op, operands, attrs, [kind], math.prod(self.shape))[0]


class LazyTranspose(Lazy):
    """That of a matrix, which is kept whole from when the first rows are read until the last."""

    def __init__(self, matrix: Lazy) -> None:
        self.shape, self.dtype = matrix.shape[::-1], matrix.dtype
        self._matrix = matrix
        self._whole: np.ndarray | None = None

    def rows(self, span: slice) -> np.ndarray:
        whole = self._matrix.read() if self._whole is None else self._whole
        self._whole = whole if span.stop < self.shape[0] else None
        return np.ascontiguousarray(whole.T[span])


def inputs_cut_by_rows(
    op: Op, inputs: Sequence[Array | Lazy], attrs: dict[str, Any], kind: Type
) -> list[bool] | None:
    """Which inputs a `LazyResult` takes by rows, or None if the op has to be run at once."""
    if not (op.cuts and kind.shape and (op.elementwise or op.view)):
        return None
    if any(isinstance(x, Lazy) and x.depth >= _LONGEST_CHAIN for x in inputs):
        return None
    for cut in op.cuts(kind, *inputs, **attrs):
        pairs = [(x, axis) for x, axis in zip(inputs, cut.inputs, strict=True) if axis is not None]
        is_by_rows = all(axis == 0 and x.shape[0] == kind.shape[0] for x, axis in pairs)
        if cut.output == 0 and is_by_rows and any(isinstance(x, Lazy) for x, _ in pairs):
            return [axis is not None for axis in cut.inputs]
    return None
