"""Cuts an operation that a host's workers divide among them down to one worker's share."""

from collections.abc import Sequence

from collectives.arrays import shares
from dpt.backends.base import Summed, Task
from dpt.compiler.sharing import ByElements, ByRows, Share
from dpt.runtime.shared_state import Host
from dpt.tensor.device import Array


def own_share(task: Task, share: Share, host: Host) -> Task | None:
    """None if this worker has nothing to do."""
    if isinstance(share, ByElements):
        inputs = own_elements(task.inputs, share.shape, host)
        outputs = own_elements(task.outputs, share.shape, host)
        return task._replace(inputs=inputs, outputs=outputs) if outputs[0].size else None
    if "merging" in task.attrs and isinstance(share, ByRows):  # the kernel picks its tokens
        return task._replace(attrs={**task.attrs, "share": (host.rank, host.size)})
    if isinstance(share, ByRows):
        *operands, ids = task.inputs
        own = shares(len(ids), host.size)[host.rank]
        for position, x in enumerate(operands):
            if position not in task.attrs["tables"]:
                operands[position] = _cut(x, 2, len(ids), own)
        return task._replace(inputs=[*operands, ids[own]]) if len(ids[own]) else None
    return task if share.number % host.size == host.rank else None


def own_elements(arrays: Sequence[Array], shape: tuple[int, ...], host: Host) -> list[Array]:
    """Of arrays that broadcast to `shape`. The slice of a dense one is dense."""
    axis = next((axis for axis, length in enumerate(shape) if length != 1), 0)
    own = shares(shape[axis], host.size)[host.rank]
    return [_cut(x, len(shape) - axis, shape[axis], own) for x in arrays]


def _cut(array: Array, from_end: int, length: int, own: slice) -> Array:
    """Along an axis of that length. An array that is broadcast along it stays whole."""
    if isinstance(array, Summed):
        return array._replace(first=_cut(array.first, from_end, length, own))
    axis = array.ndim - from_end
    return (
        array[(slice(None),) * axis + (own,)]
        if axis >= 0 and array.shape[axis] == length
        else array
    )
