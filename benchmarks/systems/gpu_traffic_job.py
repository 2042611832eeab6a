"""Prints one model's row of gpu_traffic.py, and with a second argument a row for each kind."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
from dpt_architectures import mobilenet, resnet

import dpt
from dpt.backends.cuda.loops import Job
from dpt.compiler.fuse import is_staged
from dpt.ir.program import Operation
from dpt.ir.structural import FEED
from dpt.nn import functional as F
from dpt.ops.checks import REQUIRE
from dpt.runtime.driver import compiled, current_workers
from dpt.runtime.execution.binding import bind

PLAIN = {"vocab_size": 50304, "tie_word_embeddings": False, "activation_function": "gelu"}
PLAIN |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
MODELS = {
    "resnet50": lambda: resnet("resnet50"),
    "mobilenet": mobilenet,
    "gpt2": lambda: dpt.models.from_config({"model_type": "gpt2"}, task="text-generation"),
    "gpt2-plain": lambda: dpt.models.from_config(
        {"model_type": "gpt2", **PLAIN}, task="text-generation"
    ),
}


def stepped(name: str) -> Any:
    """The model's training step, after one call."""
    model = MODELS[name]()
    model.train()
    if name.startswith("gpt2"):
        optimizer = dpt.optimizer.AdamW(1e-3, parameters=model.parameters())
        batch = np.zeros((16, 1024), "int64"), np.zeros((16, 1024), "int64")
    else:
        optimizer = dpt.optimizer.Momentum(0.1, 0.9, model.parameters())
        batch = np.zeros((256, 3, 224, 224), "float32"), np.zeros(256, "int64")

    @dpt.data_parallel
    def step(x, labels):
        with dpt.amp.auto_cast(dtype="bfloat16"):
            loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    step(*batch)
    return step


def bytes_of(array: Any) -> int:
    """An axis along which it is stretched counts once."""
    sizes = (size for size, stride in zip(array.shape, array.strides, strict=True) if stride)
    return math.prod(sizes) * array.itemsize


def traffic(operation: Operation, call: Any) -> Iterator[tuple[str, int, int]]:
    """For each kernel its kind, its operands' bytes, and those with every sweep."""
    if isinstance(call, list):
        for part in call:
            yield from traffic(operation, part)
    elif isinstance(call, Job):
        sizes = [bytes_of(x) for x in (*call.inputs, *call.outputs)]
        kind = "elementwise loops" if call.body.template == "Map" else "reductions"
        if "body" not in operation.attrs:
            kind = "copies and joins"
        elif is_staged(operation.attrs["body"]):
            kind = "loops over rows"
        yield kind, sum(sizes), int(np.dot(sizes, call.body.sweeps))
    elif call.operands:
        size = sum(map(bytes_of, call.operands))
        name = operation.attrs.get("product", operation.op).name.partition("_to_")[0]
        yield "cuBLAS" if call.warm_up else f"kernels for {name}", size, size
    elif operation.op is not REQUIRE:  # CuPy writes a temporary, which is then copied
        size = sum(x.nbytes for x in operation.inputs + 3 * operation.outputs)
        yield f"CuPy's {operation.op}", size, size


def report(name: str, by_kind: bool) -> None:
    dpt.set_device("gpu")
    step = stepped(name)
    memory = cupy.get_default_memory_pool().total_bytes()
    executable, _ = compiled(current_workers(), step._traces.latest.step)
    totals: defaultdict[str, Any] = defaultdict(lambda: np.zeros(3))
    # Feeds are written where they land, and then copied to their places.
    fed = 3 * sum(feed.output.nbytes for feed in executable.plan.program.of(FEED))
    totals["feeds"] += 0, fed, fed

    def count(calls: list[tuple[Operation, Any]], backend: object) -> list[Any]:
        for kind, *sizes in (x for pair in calls for x in traffic(*pair)):
            totals[kind] += 1, *sizes
        return []

    bind(executable, count)
    rows = [(name, sum(totals.values()), f"{memory / 1e9:.1f}")]
    if by_kind:
        rows += [(f"- {x}", totals[x], "") for x in sorted(totals, key=lambda x: -totals[x][1])]
    for label, (kernels, once, swept), held in rows:
        print(f"| {label} | {kernels:,.0f} | {once / 1e9:.1f} | {swept / 1e9:.1f} | {held} |")


if __name__ == "__main__":
    report(sys.argv[1], by_kind=len(sys.argv) > 2)
