"""Writes to slabs of a tensor, such as `out[:, t] = h`, put off until all of it is wanted.

A tensor's elements never change where they lie, since gradients and snapshots may hold them, so
each write would copy the whole. Kept as patches, a loop of writes and reads costs only its slabs.
"""

import threading

from dpt.ir.dims import estimate, product
from dpt.ir.op import Type
from dpt.ir.program import Value
from dpt.ir.structural import PATCHED
from dpt.ops.assignment import _is_state
from dpt.ops.patchwork import Patchwork
from dpt.ops.slabs import Slab, Span
from dpt.ops.slicing import SLICE
from dpt.tensor.device import Array
from dpt.tensor.dispatch import _parent, alias, operand_of, overwrite
from dpt.tensor.mode import current_device, mode
from dpt.tensor.provenance import attributed_to, user_line
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Node, Tensor

_reading = threading.RLock()  # a read rearranges the patches, and a loader's threads may all read


class DeferredWrites:
    """Those of one tensor, which it does not keep alive."""

    def __init__(self, x: Tensor, axis: int, is_tracked: bool) -> None:
        self.axis, self.is_tracked = axis, is_tracked
        """If it is not tracked, the tensor's gradient does not lead to what is written."""
        base = alias(x, is_tracked)
        self._patchwork = Patchwork(Type(x.dims, x.dtype), axis, base)
        self._recorder, self.source = mode.recorder, ""
        self._version = base._origin
        """The tensor's origin. It is a PATCHED Node once there has been a write."""
        self._reads: list[tuple[Node, Span, Array | Value]] = []
        """Since the last write. Once the whole exists, their gradients pass through it."""

    def slab(self, span: Span) -> Tensor:
        """For changing in place, and then passing to `put`."""
        with _reading, mode.using(grad_enabled=self.is_tracked):
            return self._patchwork.get(span)

    def read(self, x: Tensor, span: Span) -> Tensor:
        x._note_use()
        result = alias(self.slab(span), mode.grad_enabled)
        result._strength = x._strength
        if mode.grad_enabled and self._version is not None:
            node = Node(PATCHED, {}, None, (result._origin, self._version), None)
            result._origin, result._stop_gradient = node, False
            self._reads.append((node, span, operand_of(result)))
        return result

    def put(self, x: Tensor, span: Span, slab: Tensor, value: Tensor) -> None:
        """`slab` is what those positions hold once `value` has been written."""
        x._note_use()
        self._patchwork.put(span, slab)
        self._reads.clear()
        x._was_overwritten = True
        if self.is_tracked:
            parents = None, self._version, _parent(value)
            if any(parent is not None for parent in parents):
                self._version = Node(PATCHED, {}, None, parents, None)
            self._become_origin_of(x)
        if (recorder := self._recorder) and (x in recorder.deferred or recorder.can_defer(x)):
            recorder.deferred[x], self.source = self, user_line()
            if isinstance(x._data, Value):  # one of no program, so the old cannot pass for the new
                x._data = x._data.replace()
            if x._shares_name:  # or the tensor that it was detached from would change too
                x._name = x._name or recorder.fresh_name("detached")
        elif not recorder and isinstance(x._data, Storage):
            x._data.defer(self)
            # Patches that were partly written over still take their room.
            if self._patchwork.weight > 2 * estimate(product(x.dims)):
                x._data.catch_up()
        else:
            self.source = user_line()
            overwrite(x, Tensor(self.finish()))

    def _become_origin_of(self, x: Tensor) -> None:
        if self._recorder and not isinstance(x._data, Value):
            self._recorder.origins[x] = self._version
        else:
            x._origin, x._stop_gradient = self._version, self._version is None

    def finish(self) -> Array | Value:
        """The tensor's elements."""
        settings = mode.using(recorder=self._recorder, grad_enabled=self.is_tracked)
        with _reading, settings, attributed_to(self.source):
            whole = self._patchwork.whole()
            elements = operand_of(whole)
            if isinstance(version := self._version, Node):
                version.saved, version.parents = (elements,), (_parent(whole), *version.parents[1:])
            for node, span, slab in self._reads:
                node.op, node.saved, node.parents = SLICE, (slab, elements), (version,)
                window = {"start": span.start, "length": span.length, "step": 1}
                node.attrs = {"axis": self.axis, **window}
        return elements


def deferred_writes_of(x: Tensor) -> DeferredWrites | None:
    if mode.recorder:
        return mode.recorder.deferred.get(x)  # type: ignore[return-value]
    writes = x._data.deferred if isinstance(x._data, Storage) else None
    return writes if isinstance(writes, DeferredWrites) else None


def can_read_slab(writes: DeferredWrites, x: Tensor, slab: Slab) -> bool:
    loses_gradient = not writes.is_tracked and mode.grad_enabled and _parent(x) is not None
    return writes.axis == slab.axis and not loses_gradient


def writes_for(x: Tensor, axis: int, is_tracked: bool) -> DeferredWrites:
    """Those so far, if the next is of their kind."""
    is_tracked = is_tracked and mode.grad_enabled and not _is_state(x)
    writes = deferred_writes_of(x)
    if writes and (writes.axis, writes.is_tracked) == (axis, is_tracked):
        return writes
    return DeferredWrites(x, axis, is_tracked)


def own_copy(value: Tensor) -> Tensor:
    """For a patch, which must not change with `value`, or keep alive all that it is a view of."""
    copy = alias(value, mode.grad_enabled)
    if not mode.recorder:
        with current_device().working():
            copy._data = Storage(value._array(current_device()).copy())
    return copy
