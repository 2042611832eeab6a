"""Which eager ops run on tuned kernels, and the calls of those that are not loops."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives.group import LoneGroup
from dpt.backends.base import Task
from dpt.backends.cpu.composites import calls as composites
from dpt.backends.cpu.convolution import calls as convolution
from dpt.backends.cpu.eager.expressions import Expression, dense, reduce
from dpt.backends.cpu.kernels import can_build, make
from dpt.backends.cpu.lines import calls as lines
from dpt.backends.cpu.loops import division
from dpt.backends.cpu.lowering import CpuBackend
from dpt.backends.cpu.products import calls as products
from dpt.backends.cpu.resampling import calls as resampling
from dpt.backends.cpu.sparse import bags
from dpt.backends.scratch import private_scratch
from dpt.compiler.addends import add_in_products
from dpt.compiler.channels import keep_channels_last
from dpt.compiler.copies import insert_copies
from dpt.compiler.fuse import MOST_AXES, fits_a_loop, fuse
from dpt.compiler.specialize import fold_constants
from dpt.ir.body import Body, descend
from dpt.ir.kinds import is_half
from dpt.ir.op import REGISTRY, Op, Type
from dpt.ir.program import Operation
from dpt.ir.structural import FETCH
from dpt.ops.casting import COPY
from dpt.ops.composites import DEFINITIONS
from dpt.ops.linalg import PRODUCTS
from dpt.ops.reductions import ARGMAX, ARGMIN
from dpt.ops.scan import SCAN
from dpt.tensor.device import HOST
from dpt.tensor.pending import Pending, finished

_LARGE = 2**18
"""The size from which a call that is prepared anew beats an op that NumPy does well."""
_SIZABLE = 2**14
"""The same for an op that takes NumPy many passes."""
_LEAST_SIZES = {
    **dict.fromkeys([*PRODUCTS, ARGMAX, ARGMIN], _LARGE),
    SCAN: 2**16,  # each body takes a build
    REGISTRY["erf"]: 0,  # which NumPy lacks
}
_KERNELS = {
    op: prepare
    for family in (bags, composites, convolution, division, lines, products, resampling)
    for op, prepare in family.NATIVE.items()
    if not op.updates
}
"""Not all of the backend's: a custom op, for one, reports a failure in a way that needs a step."""

_backend = CpuBackend(HOST, LoneGroup())


def run_tuned(
    op: Op, operands: Sequence[Any], attrs: dict[str, Any], kinds: Sequence[Type], size: int
) -> list[np.ndarray | Pending] | None:
    """The op's results, or None if it is left to its array kernel."""
    if op is COPY:
        return list(operands)
    is_loop = op.expression or op.folds
    if not (is_loop or op is SCAN or op in _KERNELS):
        return None
    if size < _LEAST_SIZES.get(op, _LARGE if is_loop else _SIZABLE):
        return None
    takes_halves = op.expression or op in PRODUCTS
    for x in (*operands, *kinds):
        if (is_half(x.dtype) and not takes_halves) or len(x.shape) > MOST_AXES or 0 in x.shape:
            return None
    if (op in DEFINITIONS and operands[0].dtype != np.float32) or not can_build():
        return None
    if op.expression:
        return [Expression(op, operands, kinds[0])]
    if op.folds:
        return [reduce(op, operands[0], attrs["axes"])]
    inputs = [_laid_out_for(op, finished(x)) for x in operands]
    outputs = [HOST.empty(*kind) for kind in kinds]  # type: ignore[arg-type]
    with private_scratch():
        if op is SCAN:
            call = _scan_call(inputs, outputs, attrs)
        elif (call := _KERNELS[op](*inputs, *outputs, **attrs)) is None:
            return None
    make(call)
    return list(outputs)


def _laid_out_for(op: Op, x: np.ndarray) -> np.ndarray:
    follows_strides = op in DEFINITIONS or op in PRODUCTS or op in lines.NATIVE
    return x if follows_strides or x.flags.c_contiguous else dense(x)


def _scan_call(inputs: list[np.ndarray], outputs: list[np.ndarray], attrs: dict[str, Any]) -> Any:
    """Its body is compiled as it would be within a step."""
    body = program = attrs["body"]
    fusing = functools.partial(fuse, fits=functools.partial(fits_a_loop, halves=False))
    simplifying = _backend.rewrite, fold_constants, keep_channels_last
    for rewrite in (*simplifying, insert_copies, fusing, add_in_products):
        program = descend(rewrite, program)
    _backend.build(program)
    body = Body(body.inputs, program, (fetch.inputs[0] for fetch in program.of(FETCH)))
    task = Task(Operation(SCAN, (), ()), attrs | {"body": body}, inputs, outputs, False)
    return _backend.prepare(task)
