"""Device memory for what an op's calls hand on to each other, such as patches and partial sums."""

import itertools
import math

import cupy

from dpt.backends.cuda.kernels import ceil, power_of_two
from dpt.backends.scratch import ScratchPool
from dpt.ir.op import DType
from dpt.tensor.device import Array

USUAL_BYTES = 2**28
"""What an op should keep within, if it can work in parts."""
_ALIGNMENT = 256

_pool = ScratchPool(lambda size: cupy.empty(size, "uint8"))


def arrays(*types: tuple[tuple[int, ...], DType]) -> list[Array]:
    """Dense arrays of these shapes and types. They overlap those of every other request."""
    if not types:
        return []
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in types]
    *starts, end = itertools.accumulate(
        (ceil(n, _ALIGNMENT) * _ALIGNMENT for n in sizes), initial=0
    )
    # Calls keep their buffers, so needs that grow little by little must not each get a new one.
    memory = _pool.of_at_least(power_of_two(end) if end < USUAL_BYTES else end)
    return [
        memory[start : start + size].view(dtype).reshape(shape)
        for start, size, (shape, dtype) in zip(starts, sizes, types, strict=True)
    ]


def own_arrays(*types: tuple[tuple[int, ...], DType]) -> list[Array]:
    """Like `arrays`, but they overlap nothing."""
    return [cupy.empty(shape, dtype) for shape, dtype in types]
