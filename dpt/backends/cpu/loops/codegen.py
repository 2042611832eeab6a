"""The C source of a fused loop."""

import re
import sys
from collections.abc import Hashable
from typing import NamedTuple

from dpt.backends.cpu.kernels import NAME
from dpt.backends.expressions import c_type, element_of, operand_type
from dpt.compiler.fuse import domain_of, members_of, reductions_of
from dpt.ir.kinds import DType, is_half
from dpt.ir.program import Operation
from dpt.ir.structural import FETCH
from dpt.ops.casting import COPY

_TAKES_ANGLE = re.compile(r"\b(sin|cos)\(")


class Fold(NamedTuple):
    source: str
    identity: Hashable


class LoopSource(NamedTuple):
    body: str | None = None
    """None if the elements only pass through."""
    folds: tuple[Fold, ...] = ()
    """One for each reduction. Those give the last outputs."""
    accumulates: bool = False
    """The body folds each term into what its tile holds, as suits a reduction down columns."""

    def kernels(self) -> list[str]:
        return [*filter(None, [self.body]), *(fold.source for fold in self.folds)]


COPYING = LoopSource()


def loop_source(loop: Operation) -> LoopSource:
    reductions = reductions_of(loop)
    accumulates = any(len(domain_of(loop)) - 1 not in x.attrs["axes"] for x in reductions)
    return LoopSource(_body(loop, accumulates), tuple(map(_fold, reductions)), accumulates)


def _fold(reduction: Operation) -> Fold:
    op, dtype = reduction.op, reduction.output.dtype
    assert op.identity
    source = f"DEFINE_FOLD({NAME}, {c_type(dtype)}, {_pairing(reduction)})\n"
    return Fold(source, op.identity(dtype))


def _pairing(reduction: Operation) -> str | None:
    """The expression that combines two of its terms, x and y."""
    assert reduction.op.folds
    return reduction.op.folds.expression


def _body(loop: Operation, accumulates: bool) -> str | None:
    inputs, statements, outputs = element_of(loop, has_half_types=False)
    only_copies = all(x.op is COPY for x in members_of(loop) if x.op.elementwise)
    if len(outputs) == 1 and only_copies and not accumulates:
        return None

    setup, loads, stores = list[str](), list[str](), list[str]()
    for k, value in enumerate(inputs):
        kind = _stored_type(value.dtype)
        setup.append(f"const {kind} *in{k} = (const {kind} *)operands[{k}];")
        element = _converted("load", value.dtype, f"in{k}[i]" if value.shape else f"*in{k}")
        load = f"const {operand_type(value.dtype)} v{k} = {element};"
        (loads if value.shape else setup).append(load)
    pairings = {x.output: _pairing(x) for x in reductions_of(loop) if accumulates}
    results = (fetch.inputs[0] for fetch in loop.attrs["body"].of(FETCH))
    for k, (result, (name, dtype)) in enumerate(zip(results, outputs, strict=True), len(inputs)):
        kind = _stored_type(dtype)
        setup.append(f"{kind} *out{k} = ({kind} *)operands[{k}];")
        if pairing := pairings.get(result):
            stores.append(f"{{ {kind} x = out{k}[i], y = {name}; out{k}[i] = {pairing}; }}")
        else:
            stores.append(f"out{k}[i] = {_converted('store', dtype, name)};")
    if any(map(_TAKES_ANGLE.search, statements)):
        are_apart = f"are_apart(count, operands, {len(inputs)}, {len(outputs)})"
        loops = _loops_by_angles(loads + statements, stores, "0" if accumulates else are_apart)
    else:
        loops = _loop(loads + statements, stores)
    lines = [f"void {NAME}(int64_t count, char **operands) {{", *setup, *loops, "}\n"]
    return sys.intern("\n".join(lines))  # many plans hold the same kernel


def _loop(work: list[str], stores: list[str], clause: str = "") -> list[str]:
    opening = f"#pragma omp simd{clause}", "for (int64_t i = 0; i < count; i++) {"
    return [*opening, *work, *stores, "}"]


def _loops_by_angles(work: list[str], stores: list[str], can_repeat: str) -> list[str]:
    """Huge angles are costly to reduce, so a tile is done again if it turns out to have one.

    Where it cannot be, a loop that stores nothing first searches it. The compiler keeps of that
    only what leads to an angle.
    """
    near, noting = ["enum { MAY_BE_FAR = 0 };", *work], " reduction(|: has_far)"
    return [
        "int has_far = 0;",
        *(f"if (!({can_repeat})) {{", *_loop(near, [], noting), "}"),
        *("if (!has_far) {", *_loop(near, stores, noting), "}"),
        "if (!has_far) return;",
        *_loop(["enum { MAY_BE_FAR = 1 };", "int has_far = 0;", *work], stores),
    ]


def _stored_type(dtype: DType) -> str:
    return "uint16_t" if is_half(dtype) else c_type(dtype)


def _converted(verb: str, dtype: DType, element: str) -> str:
    return f"{verb}_{dtype.name}({element})" if is_half(dtype) else element
