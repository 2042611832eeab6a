"""Generated CUDA for the bodies of fused loops, which fill in the frames of loops.cuh."""

import functools
import math
import sys
from collections import Counter
from typing import NamedTuple

from dpt.backends.expressions import c_type, operand_type, statement_of
from dpt.compiler.fuse import MOST_AXES, domain_of, is_staged, loop_of, members_of
from dpt.ir.op import DType, Op
from dpt.ir.program import Operation, Value
from dpt.ir.structural import FEED, FETCH


class Body(NamedTuple):
    """The members of a struct that fills in a template of loops.cuh."""

    text: str
    axes: int
    template: str
    sweeps: tuple[int, ...]
    """For each operand, how many times the loop goes through it."""

    @property
    def operands(self) -> int:
        return len(self.sweeps)


def loop_body(loop: Operation) -> Body:
    return _Writer(loop).body()


@functools.cache
def copy_body(itemsize: int, axes: int = MOST_AXES) -> Body:
    copy = f"store(packs, 1, load<uint{8 * itemsize}_t>(packs, 0));"
    return _body(_sweep([copy]), axes, "Map", (1, 1))


@functools.cache
def joining_body(reduction: Op, dtype: DType) -> Body:
    """It folds the parts of a reduction that was too long for one block."""
    parts, total = Value("parts", (2, 2), dtype), Value("total", (1, 2), dtype)
    return loop_body(loop_of([Operation(reduction, (parts,), (total,), {"axes": (0,)})], [total]))


class _Writer:
    """A loop has a sweep for each reduction that must end before another op can begin.

    Values that stay the same within a sweep are variables outside it: numbers, and in a loop with
    several sweeps whatever has one element for each row.
    """

    def __init__(self, loop: Operation) -> None:
        body = loop.attrs["body"]
        self._inputs = [feed.output for feed in body.of(FEED)]
        self._outputs = [fetch.inputs[0] for fetch in body.of(FETCH)]
        self._members = members_of(loop)
        self._domain, self._is_staged = domain_of(loop), is_staged(body)
        self._operands = {x: k for k, x in enumerate([*self._inputs, *self._outputs])}
        self._names = {x: f"v{k}" for k, x in enumerate(body.producers())}
        self._stages = dict.fromkeys(self._inputs, 0)
        for member in self._members:
            latest = max(map(self._stages.__getitem__, member.inputs))
            self._stages[member.output] = latest + bool(member.op.folds)
        self._steady = {x for x in self._inputs if not x.shape}
        self._steady |= {member.output for member in self._members if member.op.folds}
        if self._is_staged:
            self._steady |= {x for x in self._names if x.shape[-1:] == (1,)}
        self._in_memory = set(self._inputs)
        self._sweeps: Counter[Value] = Counter()

    def body(self) -> Body:
        lines = [
            self._declared(x, f"load_once<{c_type(x.dtype)}>(thread, {self._operands[x]})")
            for x in self._inputs
            if x in self._steady
        ]
        for stage in range(max(self._stages.values()) + 1):
            lines += self._stage(stage)
        for x in filter(self._steady.__contains__, self._outputs):
            name = self._names[x]
            pack = (
                f"filled({name})" if self._is_staged else f"converted<{c_type(x.dtype)}>({name}s)"
            )
            lines.append(f"thread.store_result({self._operands[x]}, {pack});")
        template = "Fold" if any(member.op.folds for member in self._members) else "Map"
        sweeps = tuple(self._sweeps[x] or 1 for x in self._operands)
        return _body(lines, len(self._domain), template, sweeps)

    def _stage(self, stage: int) -> list[str]:
        lines = [
            statement_of(x, self._names)
            for x in self._members
            if x.op.elementwise and x.output in self._steady and self._stages[x.output] == stage
        ]
        reductions = [x for x in self._members if x.op.folds and self._stages[x.inputs[0]] == stage]
        stored = [x for x in self._outputs if x not in self._steady and self._stages[x] == stage]
        for reduction in reductions:
            lines += _opening(reduction, self._names[reduction.output])
        if reductions or stored:
            lines += _sweep(self._work(reductions, stored))
        for reduction in reductions:
            name = self._names[reduction.output]
            lines.append(f"thread.reduce({name}s, pair_{name});")
            if self._is_staged:
                lines.append(self._declared(reduction.output, f"{name}s.item[0]"))
        self._in_memory.update(stored)
        return lines

    def _work(self, reductions: list[Operation], stored: list[Value]) -> list[str]:
        """What a sweep does with a pack. It loads first, since a store may overwrite an input."""
        names, operands = self._names, self._operands
        needed, members = {*stored, *(x.inputs[0] for x in reductions)}, list[Operation]()
        for member in reversed(self._members):
            value = member.output
            if value in needed and value not in self._steady and value not in self._in_memory:
                members.insert(0, member)
                needed.update(member.inputs)
        loaded = [x for x in operands if x in needed & self._in_memory and x not in self._steady]
        self._sweeps.update([*loaded, *stored])
        lines = [
            f"const auto {names[x]}s = load<{c_type(x.dtype)}>(packs, {operands[x]});"
            for x in loaded
        ]
        lines += [f"Pack<{c_type(x.dtype)}> {names[x]}s;" for x in stored]
        lines.append("FOR_EACH_ITEM(i) {")
        lines += [self._declared(x, f"{names[x]}s.item[i]") for x in loaded]
        lines += [statement_of(member, names) for member in members]
        lines += [f"{names[x]}s.item[i] = {names[x]};" for x in stored]
        for reduction in reductions:
            name, term = names[reduction.output], names[reduction.inputs[0]]
            total = f"{name}s.item[i]"
            lines.append(f"if (i < packs.count) {total} = pair_{name}({total}, {term});")
        return [*lines, "}", *(f"store(packs, {operands[x]}, {names[x]}s);" for x in stored)]

    def _declared(self, value: Value, expression: str) -> str:
        return f"const {c_type(value.dtype)} {self._names[value]} = {expression};"


def _opening(reduction: Operation, name: str) -> list[str]:
    """The function that combines two terms, and a pack of totals with no terms yet."""
    op, dtype = reduction.op, reduction.output.dtype
    assert op.folds and op.identity
    kind, identity = operand_type(dtype), op.identity(dtype)
    if math.isinf(identity):
        literal = "infinity()" if identity > 0 else "-infinity()"
    else:
        literal = f"{kind}(int64_t({int(identity) % 2**64:#x}ull))"
    pair = f"[]({kind} x, {kind} y) -> {kind} {{ return {op.folds.expression}; }}"
    return [f"const auto pair_{name} = {pair};", f"auto {name}s = filled<{kind}>({literal});"]


def _sweep(lines: list[str]) -> list[str]:
    return ["thread.sweep([&](const Packs<OPERANDS> &packs) {", *lines, "});"]


def _body(lines: list[str], axes: int, template: str, sweeps: tuple[int, ...]) -> Body:
    sizes = f"static constexpr int AXES = {max(axes, 1)}, OPERANDS = {len(sweeps)};"
    run = "template <class Thread> static INLINE void run(const Thread &thread) {"
    return Body(sys.intern("\n".join([sizes, run, *lines, "}"])), max(axes, 1), template, sweeps)
