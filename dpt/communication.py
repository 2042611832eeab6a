"""Collectives on tensors, for code between steps. Users find them in `dpt.distributed`."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from collectives.group import ProcessGroup
from collectives.world import connect
from dpt.ir.kinds import is_float
from dpt.ir.program import Value
from dpt.tensor.dispatch import as_tensor, overwrite
from dpt.tensor.mode import mode
from dpt.tensor.provenance import user_line
from dpt.tensor.recorder import Recorder
from dpt.tensor.tensor import Tensor, TensorLike
from dpt.tensor.views import writes


class ReduceOp(enum.IntEnum):
    """How `all_reduce` and `reduce` combine the workers' elements.

    `SUM`, `PROD`, `MAX` and `MIN` take any numbers, and `AVG`, their mean, takes only floats.
    """

    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3
    AVG = 4


class Task:
    """A collective that was started. It has always finished by the time that you get this."""

    def wait(self) -> bool:
        """Wait for the result, and return True."""
        return True

    def is_completed(self) -> bool:
        """Whether the result is there."""
        return True


def _outside_programs(base: Tensor, *operands: object) -> Recorder[Tensor] | None:
    """A write through a view goes straight to the elements, also while a program is built."""
    is_recorded = isinstance(base._data, Value) or (mode.recorder and mode.recorder.is_step)
    return mode.recorder if is_recorded else None


@writes("tensor", returns_it=False, recorder_for=_outside_programs)
def all_reduce(
    tensor: Tensor, op: int = ReduceOp.SUM, group: None = None, sync_op: bool = True
) -> Task:
    """Combine the workers' tensors, and put the result in each of them.

    Args:
        tensor: A tensor or NumPy array, of one shape and dtype on every worker.
        op: A `ReduceOp`.
        group: None, for all workers. There are no smaller groups.
        sync_op: With False you must `wait()` on the result before using the tensor.

    Example:
        >>> count = dpt.to_tensor([3])
        >>> task = dpt.distributed.all_reduce(count)
        >>> count.item() == 3 * dpt.distributed.get_world_size()
        True
    """
    return _reduce("all_reduce", tensor, op, group, None)


@writes("tensor", returns_it=False, recorder_for=_outside_programs)
def reduce(
    tensor: Tensor, dst: int, op: int = ReduceOp.SUM, group: None = None, sync_op: bool = True
) -> Task:
    """As `all_reduce`, but only the tensor of rank `dst` changes."""
    return _reduce("reduce", tensor, op, group, dst)


@writes("tensor", returns_it=False, recorder_for=_outside_programs)
def broadcast(tensor: Tensor, src: int, group: None = None, sync_op: bool = True) -> Task:
    """Give every worker's tensor the elements of rank `src`'s. See `all_reduce` for the rest."""
    comm = _workers_for("broadcast", group, tensor)
    src = _rank("broadcast", "src", src, comm)
    elements = _copy_of("broadcast", tensor)
    comm.broadcast(elements, src)
    if comm.rank != src:
        _fill(tensor, elements)
    return Task()


def all_gather(
    tensor_list: list[Tensor], tensor: TensorLike, group: None = None, sync_op: bool = True
) -> Task:
    """Collect every worker's tensor, in rank order. See `all_reduce` for the other arguments.

    Args:
        tensor_list: An empty list, which gains a tensor for each worker, or a list of that many
            tensors like `tensor`, which are overwritten.
        tensor: Of one shape and dtype on every worker.

    Example:
        >>> parts = []
        >>> task = dpt.distributed.all_gather(parts, dpt.ones([2]))
        >>> dpt.concat(parts).shape == [2 * dpt.distributed.get_world_size()]
        True
    """
    comm = _workers_for("all_gather", group, tensor)
    _require_list("all_gather", tensor_list)
    with mode.using(recorder=None):
        elements = as_tensor(tensor)._read()
    fits = [
        isinstance(x, Tensor) and (x.dims, x.dtype) == (elements.shape, elements.dtype)
        for x in tensor_list
    ]
    if fits and fits != [True] * comm.size:
        raise ValueError(
            f"all_gather fills an empty list, or a list with a {elements.dtype} tensor of shape "
            f"{list(elements.shape)} for each of the {comm.size} workers."
        )
    gathered = comm.all_gather(elements[np.newaxis])
    parts = [gathered[rank, ...] for rank in range(comm.size)]
    if len(set(map(id, tensor_list))) < comm.size:  # empty, or made as `[zeros] * size`
        tensor_list[:] = map(Tensor, parts)
    else:
        for target, part in zip(tensor_list, parts, strict=True):
            _fill(target, part)
    return Task()


def all_gather_object(object_list: list[Any], obj: Any, group: None = None) -> None:
    """Append every worker's `obj` to `object_list`, in rank order. They travel as pickles."""
    comm = _workers_for("all_gather_object", group)
    _require_list("all_gather_object", object_list)
    object_list += comm.all_gather_object(obj)


def broadcast_object_list(object_list: list[Any], src: int, group: None = None) -> None:
    """Give every worker's list the items of rank `src`'s. They travel as a pickle."""
    comm = _workers_for("broadcast_object_list", group)
    _require_list("broadcast_object_list", object_list)
    object_list[:] = comm.broadcast_object(
        object_list, _rank("broadcast_object_list", "src", src, comm)
    )


def _reduce(name: str, tensor: Tensor, op: int, group: None, dst: int | None) -> Task:
    comm = _workers_for(name, group, tensor)
    if not isinstance(op, int) or op not in list(ReduceOp):
        raise ValueError(f"{name}: op must be a dpt.distributed.ReduceOp, not {op!r}.")
    if name == "reduce":
        dst = _rank(name, "dst", dst, comm)
    elements, op = _copy_of(name, tensor), ReduceOp(op)
    if op is ReduceOp.AVG and not is_float(elements.dtype):
        raise TypeError(f"{name}: a {elements.dtype} tensor cannot hold an average. Cast it.")
    combine: Callable[..., None] = comm.all_reduce if dst is None else comm.reduce
    roots = () if dst is None else (dst,)
    if op is ReduceOp.AVG:
        # The sum could overflow 16 bits. The axis keeps a peer's SUM from passing for this call.
        total = elements.astype(np.promote_types(elements.dtype, np.float32))[np.newaxis]
        combine(total, "sum", *roots)
        elements[...] = total[0] / comm.size
    else:
        combine(elements, op.name.lower(), *roots)
    if dst in (None, comm.rank):
        _fill(tensor, elements)
    return Task()


def _workers_for(name: str, group: None, *tensors: object) -> ProcessGroup:
    if group is not None:
        raise ValueError(f"{name}: group must be None, since every collective is of all workers.")
    recorder = mode.recorder
    in_step = recorder is not None and recorder.is_step
    if tensors and (in_step or isinstance(getattr(tensors[0], "_data", None), Value)):
        raise RuntimeError(
            f"{user_line()}: {name} cannot be part of a step or a static program, whose tensors "
            "stand for the whole batch already: a sum, a mean or a gradient covers every worker's "
            "rows. Remove the call, and any division by the number of workers that goes with it."
        )
    if recorder and in_step and not recorder.can_read:
        raise RuntimeError(
            f"{user_line()}: {name} would run only while this step is traced. Call it between "
            "steps."
        )
    return connect()


def _rank(name: str, parameter: str, rank: Any, comm: ProcessGroup) -> int:
    if not isinstance(rank, int | np.integer) or not 0 <= rank < comm.size:
        raise ValueError(f"{name}: {parameter}={rank!r} is not a rank of this job of {comm.size}.")
    return int(rank)


def _require_list(name: str, items: object) -> None:
    if not isinstance(items, list):
        raise TypeError(f"{name} first takes the list to fill, not {type(items).__name__}.")


def _copy_of(name: str, tensor: object) -> np.ndarray:
    """The tensor changes only once the collective has succeeded."""
    if isinstance(tensor, Tensor):
        return tensor.numpy()
    if isinstance(tensor, np.ndarray) and tensor.flags.writeable:
        return np.array(tensor, order="C")
    raise TypeError(
        f"{name} works in place, on a tensor or a writable NumPy array, not on this "
        f"{type(tensor).__name__}. Make one with dpt.to_tensor."
    )


def _fill(target: Tensor | np.ndarray, elements: np.ndarray) -> None:
    if isinstance(target, Tensor):
        with mode.using(recorder=None):
            overwrite(target, Tensor(elements))
    else:
        target[...] = elements
