"""A tensor kept as pieces along one axis, so that changing a piece costs only that piece."""

import bisect
import operator
from typing import NamedTuple

import numpy as np

from dpt.ir.dims import estimate, product, with_dim
from dpt.ir.op import Type
from dpt.ops.creation import zeros
from dpt.ops.logic import WHERE
from dpt.ops.slabs import Span
from dpt.ops.slicing import CONCAT, narrow
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, constant
from dpt.tensor.tensor import Tensor

_LEAST_WEIGHT = 256  # a piece's Python objects take about as much room as this many elements


class _Patch(NamedTuple):
    """Positions `start` to `stop` come from `piece`, whose own first position is `origin`."""

    start: int
    stop: int
    piece: Tensor
    origin: int


_START, _STOP = operator.attrgetter("start"), operator.attrgetter("stop")


class Patchwork:
    """Patches over `base`, or over zeros. They are joined by ordinary ops, which have gradients."""

    def __init__(self, kind: Type, axis: int, base: Tensor | None = None) -> None:
        self.kind, self.axis, self._base = kind, axis, base
        self.weight = 0
        """The elements of all the pieces that it has been given, which it may still hold."""
        self._patches: list[_Patch] = []
        """In order, and with no overlap."""

    def put(self, span: Span, piece: Tensor) -> None:
        """It takes `piece` over."""
        found = self._overlapping(span)
        covered, kept = self._patches[found], [_Patch(span.start, span.stop, piece, span.start)]
        if covered and covered[0].piece is piece:
            return
        if covered and covered[0].start < span.start:
            kept.insert(0, covered[0]._replace(stop=span.start))
        if covered and covered[-1].stop > span.stop:
            kept.append(covered[-1]._replace(start=span.stop))
        self._patches[found] = kept
        self.weight += max(estimate(product(piece.dims)), _LEAST_WEIGHT)

    def add(self, span: Span, piece: Tensor) -> None:
        is_blank = self._base is None and not self._patches[self._overlapping(span)]
        self.put(span, piece if is_blank else self.get(span) + piece)

    def get(self, span: Span) -> Tensor:
        """Those positions. This may be a piece itself, so a change to it changes the whole."""
        patches = self._patches[self._overlapping(span)]
        if not patches:
            return (
                self._zeros(span.length) if self._base is None else self._cut(self._base, span, 0)
            )
        parts, patched, reached = [], [], span.start
        for start, stop, piece, origin in patches:
            own = Span(max(start, span.start), min(stop, span.stop))
            if own.start > reached:
                parts.append(self._zeros(own.start - reached))
            is_whole = own.length == piece.dims[self.axis]
            parts.append(piece if is_whole else self._cut(piece, own, origin))
            patched.append(slice(own.start - span.start, own.stop - span.start))
            reached = own.stop
        if reached < span.stop:
            parts.append(self._zeros(span.stop - reached))
        joined = apply(CONCAT, *parts, axis=self.axis) if len(parts) > 1 else parts[0]
        if self._base is not None and len(patched) < len(parts):
            # Slices of the base would gather it, should this be the axis that workers share out.
            is_patched = np.zeros(span.length, bool)
            for window in patched:
                is_patched[window] = True
            line = with_dim((1,) * joined.ndim, self.axis, span.length)
            mask = constant(is_patched.reshape(line), dtypes.bool_)
            is_whole = span.length == self.kind.shape[self.axis]
            base = self._base if is_whole else self._cut(self._base, span, 0)
            joined = apply(WHERE, mask, joined, base)
        if len(parts) > 1:  # so that reading a growing prefix takes a few ops each time
            self.put(span, joined)
        return joined

    def whole(self) -> Tensor:
        return self.get(Span(0, self.kind.shape[self.axis]))  # type: ignore[arg-type]

    def _overlapping(self, span: Span) -> slice:
        first = bisect.bisect_right(self._patches, span.start, key=_STOP)
        return slice(first, bisect.bisect_left(self._patches, span.stop, first, key=_START))

    def _cut(self, x: Tensor, span: Span, origin: int) -> Tensor:
        return narrow(x, self.axis, span.start - origin, span.length)

    def _zeros(self, length: int) -> Tensor:
        return zeros(with_dim(self.kind.shape, self.axis, length), self.kind.dtype)
