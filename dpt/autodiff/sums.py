"""Adds up the gradients that reach one tensor."""

import functools
import operator

from dpt.ir.op import Type
from dpt.ir.program import Operation
from dpt.ops.patchwork import Patchwork
from dpt.ops.slabs import Span
from dpt.ops.slicing import UNSLICE
from dpt.tensor.dispatch import apply
from dpt.tensor.provenance import as_gradient_of
from dpt.tensor.tensor import Node, Tensor


class GradientSum:
    """Those of slices stay apart until the end: padded one by one, a loop's would be quadratic."""

    def __init__(self) -> None:
        self._total: Tensor | None = None
        self._first_slice: tuple[Node, Type, Tensor] | None = None
        self._by_axis: dict[int, Patchwork] = {}
        self._last_slice: Operation | None = None

    def add(self, gradient: Tensor) -> None:
        self._total = gradient if self._total is None else self._total + gradient

    def add_slice(self, node: Node, whole: Type, gradient: Tensor) -> None:
        """`node` took a slice, which `is_patch`, of a tensor of that type."""
        self._last_slice = node.recorded
        if not (self._first_slice or self._by_axis):
            self._first_slice = node, whole, gradient
            return
        if self._first_slice:
            self._patch(*self._first_slice)
            self._first_slice = None
        self._patch(node, whole, gradient)

    def total(self) -> Tensor:
        if self._total is not None and not (self._first_slice or self._by_axis):
            return self._total
        with as_gradient_of(self._last_slice):
            terms = [patchwork.whole() for patchwork in self._by_axis.values()]
            if self._first_slice:
                node, whole, gradient = self._first_slice
                axis, start, step = (node.attrs[key] for key in ("axis", "start", "step"))
                size = whole.shape[axis]
                terms = [apply(UNSLICE, gradient, axis=axis, size=size, start=start, step=step)]
            return functools.reduce(
                operator.add, terms if self._total is None else [self._total, *terms]
            )

    def _patch(self, node: Node, whole: Type, gradient: Tensor) -> None:
        axis, start, length, step = (node.attrs[x] for x in ("axis", "start", "length", "step"))
        low, high = sorted((start, start + (length - 1) * step))
        span = Span(low, high + 1)
        if step != 1 and length > 1:
            gradient = apply(
                UNSLICE, gradient, axis=axis, size=span.length, start=start - low, step=step
            )
        self._by_axis.setdefault(axis, Patchwork(whole, axis)).add(span, gradient)


def is_patch(node: Node, whole: Type) -> bool:
    """Whether a slice has elements, and all its sizes along the axis are known."""
    sizes = whole.shape[node.attrs["axis"]], node.attrs["start"], node.attrs["length"]
    return all(isinstance(size, int) for size in sizes) and node.attrs["length"] > 0
