"""In eager code, stands in for the arrays that a `recompute` block made, and makes them again."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dpt.ir.op import Op, Type
from dpt.tensor import eager
from dpt.tensor.device import Array, Device
from dpt.tensor.pending import finished

_serials = itertools.count()


@dataclass(eq=False, slots=True)
class _Call:
    op: Op
    attrs: dict[str, Any]
    inputs: list[Array | Dropped]
    kinds: list[Type]
    device: Device
    block: Tape
    serial: int


class Dropped:
    """An array that is not kept, as the call that gave it."""

    def __init__(self, array: Array, call: _Call, position: int) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self.call, self.position = call, position
        self.original = weakref.ref(array)
        self.repeat: Array | None = None
        self.is_saved = self.leaves_block = False

    def at_hand(self) -> Array | None:
        return self.original() if self.repeat is None else self.repeat


class Tape:
    """Notes the ops of one block. One that is nested shares what the outer has noted."""

    def __init__(self, outer: Tape | None) -> None:
        self._made: dict[int, Dropped] = outer._made if outer else {}

    def close(self) -> None:
        """From now on, only the graph keeps its calls and their inputs alive."""
        self._made = {}

    def note(
        self,
        op: Op,
        attrs: dict[str, Any],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        device: Device,
    ) -> None:
        if not op.is_repeatable or not any(x.shape for x in outputs):
            return
        operands = list(map(self._stand_in, inputs))
        kinds = [Type(x.shape, x.dtype) for x in outputs]
        for x in operands:
            if isinstance(x, Dropped) and x.call.block is not self:
                x.leaves_block = True
        call = _Call(op, attrs, operands, kinds, device, self, next(_serials))
        for position, array in enumerate(outputs):
            if not any(array is x for x in inputs):
                self._made[id(array)] = Dropped(array, call, position)

    def saving(self, arrays: Sequence[Array]) -> tuple[Array | Dropped, ...]:
        """What a gradient keeps in their place."""
        saved = tuple(map(self._stand_in, arrays))
        for x in saved:
            if isinstance(x, Dropped):
                x.is_saved = True
        return saved

    def _stand_in(self, array: Array) -> Array | Dropped:
        made = self._made.get(id(array))
        return made if made and made.original() is array else array


def restored(saved: Any) -> Any:
    """The array that it stands for, if it is `Dropped`."""
    if not isinstance(saved, Dropped):
        return saved
    array = saved.at_hand()
    return _replay(saved) if array is None else array


def release(saved: Any) -> None:
    if isinstance(saved, Dropped):
        saved.repeat = None


def _replay(target: Dropped) -> Array:
    """Whatever its block's gradient will want is kept on the way, so that each op runs once."""
    arrays: dict[Dropped, Array] = {}
    missing: dict[_Call, list[Dropped]] = {}
    readers, waiting = Counter([target]), [target]
    while waiting:
        dropped = waiting.pop()
        if (array := dropped.at_hand()) is not None:
            arrays[dropped] = array
            continue
        call = dropped.call
        for x in () if call in missing else call.inputs:
            if isinstance(x, Dropped):
                waiting += [] if readers[x] else [x]
                readers[x] += 1
        missing.setdefault(call, []).append(dropped)

    def taken(x: Array | Dropped) -> Array:
        if not isinstance(x, Dropped):
            return x
        readers[x] -= 1
        return arrays[x] if readers[x] else arrays.pop(x)

    for call in sorted(missing, key=lambda call: call.serial):
        inputs = list(map(taken, call.inputs))
        outputs = eager.run(call.device, call.op, inputs, call.attrs, call.kinds)
        for x in missing[call]:
            arrays[x] = finished(outputs[x.position])
            if x.leaves_block or (x.is_saved and call.block is target.call.block):
                x.repeat = arrays[x]
    return arrays[target]
