"""Describes what a scheduled program sends between workers, and why."""

from collections import Counter

from dpt.ir.placement import Sharded
from dpt.ir.program import Program, describe
from dpt.ir.structural import ALL_REDUCE, COLLECTIVES, FEED


def explain(program: Program, workers: int) -> str:
    collectives = program.of(*COLLECTIVES)
    lines = [f"{_counted(workers, 'worker')}, {_counted(len(collectives), 'collective')} a step"]
    for feed in program.of(FEED):
        value = feed.output
        if isinstance(value.placement, Sharded):
            rows = " + ".join(map(str, value.placement.split))
            lines.append(f"input {feed.attrs['name']}: {describe(value)}, rows dealt {rows}")
        elif value.shape and workers > 1:
            lines.append(f"input {feed.attrs['name']}: {describe(value)}, whole on every worker")
    for operation in collectives:
        nbytes = sum(value.nbytes for value in operation.outputs)
        lines.append(f"{operation.type}: {nbytes:,} bytes")
        if operation.op is ALL_REDUCE:
            causes = operation.attrs["causes"]
        else:
            causes = [(operation.attrs["cause"], operation.source)]
        for (cause, source), count in Counter(causes).items():
            lines.append(f"    {_counted(count, 'tensor')} for {cause}, at {source}")
    return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
