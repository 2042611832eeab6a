"""Joins the workers' timelines in a file that Perfetto opens, and prints a summary."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from collectives.group import ProcessGroup, Tag
from dpt.runtime.debugging.timeline import Activity, Kind, Timeline

_SHARES = (Kind.COMPUTE, Kind.COMMUNICATION, Kind.PEERS, Kind.DATA)
_COSTLIEST = 10
_MOST_ROWS = 8


def report(comm: ProcessGroup, timeline: Timeline, path: Path) -> None:
    comm.handshake(Tag.PROFILE_END)
    # Hosts' clocks differ, but all workers left that handshake at about the same moment.
    timelines, ends = zip(*comm.all_gather_object((timeline, time.perf_counter())), strict=True)
    if comm.rank == 0:
        print(summary(timelines), file=sys.stderr)
        path.write_text(json.dumps({"traceEvents": list(_trace_events(timelines, ends))}))
        print(f"The timeline is in {path}; open it in ui.perfetto.dev.", file=sys.stderr)


def summary(timelines: Sequence[Timeline]) -> str:
    if not all(timeline.steps for timeline in timelines):
        return "The profile has no summary: no step ran a second time."
    headings = ["rank", "whole step", *(kind.value for kind in _SHARES), "other Python"]
    lines = [f"Milliseconds a step, over {timelines[0].steps} steps:", "  ".join(headings)]
    # The ranks that wait least are those that hold the others up.
    shown = sorted(range(len(timelines)), key=lambda rank: _share(timelines[rank], Kind.PEERS))
    for rank in sorted(shown[:_MOST_ROWS]):
        timeline = timelines[rank]
        shares = [_share(timeline, kind) for kind in _SHARES]
        seconds = [timeline.seconds, *shares, timeline.seconds - sum(shares)]
        cells = [str(rank), *(f"{1000 * x / timeline.steps:.3f}" for x in seconds)]
        lines.append("  ".join(map(str.rjust, cells, map(len, headings))))

    costs: Counter[Activity] = Counter()
    for timeline in timelines:
        costs.update({x: t for x, t in timeline.totals.items() if x.kind is Kind.COMPUTE})
    steps = sum(timeline.steps for timeline in timelines)
    lines.append("The costliest kernels, each with the line that it or its gradient comes from:")
    for (_, name, source), cost in costs.most_common(_COSTLIEST):
        lines.append(f"{1000 * cost / steps:10.3f}  {name:<36} {source}")
    return "\n".join(lines)


def _share(timeline: Timeline, kind: Kind) -> float:
    return sum(seconds for activity, seconds in timeline.totals.items() if activity.kind is kind)


def _trace_events(timelines: Sequence[Timeline], ends: Sequence[float]) -> Iterator[dict[str, Any]]:
    """In Chrome's trace format, whose times are microseconds."""
    length = max(
        end - min((start for _, start, _ in timeline.events), default=end)
        for timeline, end in zip(timelines, ends, strict=True)
    )
    for rank, (timeline, end) in enumerate(zip(timelines, ends, strict=True)):
        place = {"pid": rank + 1, "tid": rank + 1}
        yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}, **place}
        for (kind, name, source), start, seconds in timeline.events:
            times = {"ts": round(1e6 * (start - end + length), 3), "dur": round(1e6 * seconds, 3)}
            details = {"args": {"source": source}} if source else {}
            yield {"ph": "X", "name": name, "cat": kind.value, **times, **place, **details}
