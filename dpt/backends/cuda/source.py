"""The source of CUDA modules: generated loops, and the files of written kernels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dpt.backends.cuda.bodies import Body

# Without contraction, an expression rounds as it does on the processor.
OPTIONS = ("--std=c++17", "--fmad=false")

_FOLDER = Path(__file__).parent
_KERNEL = 'extern "C" __global__ void __launch_bounds__(THREADS)'


def single_kernels(bodies: Sequence[Body]) -> str:
    """`loop0`, `loop1` and so on, each of which takes its job by value."""
    kernels = [
        f"{_KERNEL} loop{i}(const {body.template}<Body{i}> job) {{ run(job, blockIdx.x); }}"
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
        f"{_KERNEL} loops(const int64_t *table) {{",
        "const Entry *entry = (const Entry *)(table + table[blockIdx.x]);",
        "switch (entry->body) {",
        *cases,
        "}}",
    ]
    return _module([*_structs(bodies), *lines])


def file_module(name: str, types: Mapping[str, str]) -> str:
    """`types` says which C type each of the file's type names stands for."""
    aliases = [f"typedef {kind} {alias};" for alias, kind in types.items()]
    return _module([*aliases, *((_FOLDER / x).read_text() for x in ("windows.cuh", name))])


def _structs(bodies: Sequence[Body]) -> list[str]:
    return [f"struct Body{i} {{\n{body.text}\n}};" for i, body in enumerate(bodies)]


def _module(parts: list[str]) -> str:
    headers, includes = ["packs.cuh", "loops.cuh", "../expressions.h"], []
    if any("float16_t" in part for part in parts):  # NVIDIA's headers are slow to compile
        headers.append("halves.cuh")
        includes = ["#include <cuda_fp16.h>", "#include <cuda_bf16.h>"]
    texts = [(_FOLDER / name).read_text() for name in headers]
    return "\n".join([*includes, "namespace dpt {", *texts, *parts, "}", "using namespace dpt;\n"])
