"""Describes what a scheduled program sends between workers, and why."""

from collections import Counter

from dpt.ir.dims import product
from dpt.ir.placement import Sharded
from dpt.ir.program import Program, describe
from dpt.ir.structural import COLLECTIVES, FEED


def explain(program: Program, workers: int) -> str:
    collectives = program.of(*COLLECTIVES)
    lines = [f"{_counted(workers, 'worker')}, {_counted(len(collectives), 'collective')} a step"]
    for feed in program.of(FEED):
        value = feed.output
        if value.is_dynamic:
            continue
        label = feed.attrs["name"] + " (lengths)" * ("part" in feed.attrs)
        if isinstance(value.placement, Sharded):
            rows = " + ".join(map(str, value.placement.split))
            lines.append(f"input {label}: {describe(value)}, rows dealt {rows}")
        elif value.shape and workers > 1:
            lines.append(f"input {label}: {describe(value)}, whole on every worker")
    for operation in collectives:
        outputs = operation.outputs
        size = sum(product(value.shape) * value.dtype.itemsize for value in outputs)
        lines.append(f"{operation.type}: {f'{size:,}' if isinstance(size, int) else size} bytes")
        causes = operation.attrs.get("causes") or [(operation.attrs["cause"], operation.source)]
        for (cause, source), count in Counter(causes).items():
            lines.append(f"    {_counted(count, 'tensor')} for {cause}, at {source}")
    return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
