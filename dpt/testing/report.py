"""The table that a check prints, and its verdict."""

from dataclasses import dataclass
from typing import NamedTuple

from dpt.testing.tolerances import KINDS, Difference

_MOST_ROWS = 20


class Verdict(NamedTuple):
    passed: bool
    text: str
    steps_to_repeat: int = 0
    """How many steps to repeat in float64. If that cannot be done, this verdict stands."""


@dataclass(frozen=True)
class Row:
    """One step's differences."""

    number: int
    name: str
    differences: list[Difference]
    in_float64: list[Difference] | None = None
    """Those of the same step, from the same state, if it was repeated."""

    @property
    def is_doubtful(self) -> bool:
        excesses = [x for x in self.differences if x.is_too_large]
        return bool(excesses) and all(x.may_be_rounding for x in excesses)

    @property
    def faults(self) -> list[Difference]:
        if not self.is_doubtful:
            return [x for x in self.differences if x.is_too_large]
        if self.in_float64 is None:
            return [x for x in self.differences if not x.is_tolerable]
        return [x for x in self.in_float64 if x.is_too_large]


def judge(rows: list[Row], workers: int, problem: str | None) -> Verdict:
    """`problem` is a reason to fail that is no difference in a row."""
    failed = [row for row in rows if row.faults]
    unsettled = [row for row in rows if row.is_doubtful and row.in_float64 is None]
    if certain := [row for row in failed if row not in unsettled]:
        failed, unsettled = certain, []
    to_repeat = unsettled[-1].number if unsettled and not problem else 0
    if failed:
        first = failed[0].faults[0]
        problem = (
            f"step {failed[0].number} ({failed[0].name}) is the first to differ, in {first.kind} "
            f"{first.name}: {first.detail}{' in float64 too' * bool(failed[0].in_float64)}."
        )
    shown = [row for row in rows if row.number <= _MOST_ROWS or row in failed[:1]]
    table = [["step", "", *KINDS, ""]]
    for row in shown:
        outcome = "DIFFERS" if row in failed else _agreement(row)
        table.append([str(row.number), row.name, *(_largest(row, k) for k in KINDS), outcome])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table] if rows else []
    if len(shown) < len(rows):
        lines.append(f"({len(rows) - len(shown)} more not shown)")
    if problem:
        return Verdict(False, "\n".join([*lines, f"FAILED: {problem}"]), to_repeat)
    values = sum(len(row.differences) for row in rows)
    ending = (
        f"PASSED: {_count(values, 'value')} in {_count(len(rows), 'step')} agree between one "
        f"eager worker and {_count(workers, 'worker')}."
    )
    return Verdict(True, "\n".join([*lines, ending]), to_repeat)


def _agreement(row: Row) -> str:
    return "ok" if not row.is_doubtful else "ok in float64" if row.in_float64 else "doubtful"


def _largest(row: Row, kind: str) -> str:
    sizes = [x.size for x in row.differences if x.kind == kind]
    return "-" if not sizes else f"{max(sizes):.1e}" if any(sizes) else "0"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
