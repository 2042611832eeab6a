"""Generated CUDA source: the bodies of fused loops, and the modules that hold their kernels."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dpt.backends.expressions import c_type, element_of, operand_type
from dpt.compiler.fuse import MOST_AXES, domain_of, reduction_of
from dpt.ir.op import DType, Op
from dpt.ir.program import Operation

# Without contraction, an expression rounds as it does on the processor.
OPTIONS = ("--std=c++17", "--fmad=false")

_FOLDER = Path(__file__).parent


class Body(NamedTuple):
    """The members of a struct that fills in a template of loops.cuh."""

    text: str
    axes: int
    operands: int
    template: str


def loop_body(loop: Operation) -> Body:
    inputs, statements, outputs = element_of(loop)
    loads = [
        f"const {c_type(x.dtype)} v{k} = *(const {c_type(x.dtype)} *)at[{k}];"
        for k, x in enumerate(inputs)
    ]
    stores = [
        f"*({c_type(dtype)} *)at[{k}] = {name};"
        for k, (name, dtype) in enumerate(outputs, len(inputs))
    ]
    axes, operands = len(domain_of(loop)), len(inputs) + len(outputs)
    if reduction := reduction_of(loop):
        lines = [*loads, *statements, *stores[:-1], f"return {outputs[-1][0]};"]
        return _fold(reduction.op, reduction.output.dtype, lines, axes, operands)
    return _body("Map", [_element("void", [*loads, *statements, *stores])], axes, operands)


@functools.cache
def copy_body(itemsize: int, axes: int = MOST_AXES) -> Body:
    word = f"uint{8 * itemsize}_t"
    return _body("Map", [_element("void", [f"*({word} *)at[1] = *({word} *)at[0];"])], axes, 2)


@functools.cache
def joining_body(reduction: Op, dtype: DType) -> Body:
    """It folds the parts of a reduction that was too long for one block."""
    return _fold(reduction, dtype, ["return *(const Result *)at[0];"], 1, 2)


def _fold(reduction: Op, dtype: DType, lines: list[str], axes: int, operands: int) -> Body:
    assert reduction.folds is not None
    kind, expression = operand_type(dtype), reduction.folds.expression
    members = [
        f"typedef {c_type(dtype)} Result;",
        f"static INLINE Result pair({kind} x, {kind} y) {{ return {expression}; }}",
        _element("Result", lines),
    ]
    return _body("Fold", members, axes, operands)


def _element(result: str, lines: list[str]) -> str:
    return "\n".join([f"static INLINE {result} element(char *const *at) {{", *lines, "}"])


def _body(template: str, members: list[str], axes: int, operands: int) -> Body:
    sizes = f"static constexpr int AXES = {max(axes, 1)}, OPERANDS = {operands};"
    return Body(sys.intern("\n".join([sizes, *members])), max(axes, 1), operands, template)


def single_kernels(bodies: Sequence[Body]) -> str:
    """`loop0`, `loop1` and so on, each of which takes its job by value."""
    kernels = [
        f'extern "C" __global__ void loop{i}(const {body.template}<Body{i}> job) '
        "{ run(job, blockIdx.x); }"
        for i, body in enumerate(bodies)
    ]
    return _module([*_structs(bodies), *kernels])


def horizontal_kernel(bodies: Sequence[Body]) -> str:
    """`loops`, in which each block looks up its job in a table."""
    cases = [
        f"case {i}: return run_entry<{body.template}<Body{i}>>(entry);"
        for i, body in enumerate(bodies)
    ]
    lines = [
        'extern "C" __global__ void loops(const int64_t *table) {',
        "const Entry *entry = (const Entry *)(table + table[blockIdx.x]);",
        "switch (entry->body) {",
        *cases,
        "}}",
    ]
    return _module([*_structs(bodies), *lines])


def file_module(name: str) -> str:
    return _module([(_FOLDER / name).read_text()])


def _structs(bodies: Sequence[Body]) -> list[str]:
    return [f"struct Body{i} {{\n{body.text}\n}};" for i, body in enumerate(bodies)]


def _module(parts: list[str]) -> str:
    headers, includes = ["loops.cuh", "../expressions.h"], []
    if any("float16_t" in part for part in parts):  # NVIDIA's headers are slow to compile
        headers.append("halves.cuh")
        includes = ["#include <cuda_fp16.h>", "#include <cuda_bf16.h>"]
    texts = [(_FOLDER / name).read_text() for name in headers]
    return "\n".join([*includes, "namespace dpt {", *texts, *parts, "}", "using namespace dpt;\n"])
