"""The table that a check prints, and its verdict."""

from dataclasses import dataclass

from dpt.testing.tolerances import KINDS, Difference, ties_allowed

_MOST_ROWS = 20


@dataclass(frozen=True)
class Row:
    number: int
    name: str
    differences: list[Difference]

    @property
    def excesses(self) -> list[Difference]:
        return [x for x in self.differences if x.is_too_large]

    @property
    def may_be_a_tie(self) -> bool:
        return bool(self.excesses) and all(x.may_be_a_tie for x in self.excesses)


def judge(rows: list[Row], workers: int, problem: str | None) -> tuple[bool, str]:
    """`problem` is a reason to fail that is no difference in a row."""
    ties = [row for row in rows if row.may_be_a_tie]
    excused = ties if len(ties) <= ties_allowed(len(rows)) else []
    failed = [row for row in rows if row.excesses and row not in excused]
    if failed:
        first = failed[0].excesses[0]
        problem = (
            f"step {failed[0].number} ({failed[0].name}) is the first to differ, in {first.kind} "
            f"{first.name}: {first.detail}."
        )
    shown = [row for row in rows if row.number <= _MOST_ROWS or row in (*failed[:1], *excused)]
    table = [["step", "", *KINDS, ""]]
    for row in shown:
        outcome = "DIFFERS" if row in failed else "tie" if row in excused else "ok"
        table.append([str(row.number), row.name, *(_largest(row, k) for k in KINDS), outcome])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table] if rows else []
    if len(shown) < len(rows):
        lines.append(f"({len(rows) - len(shown)} more not shown)")
    if problem:
        return False, "\n".join([*lines, f"FAILED: {problem}"])
    values = sum(len(row.differences) for row in rows)
    ending = (
        f"PASSED: {_count(values, 'value')} in {_count(len(rows), 'step')} agree between one "
        f"eager worker and {_count(workers, 'worker')}."
    )
    return True, "\n".join([*lines, ending])


def _largest(row: Row, kind: str) -> str:
    sizes = [x.size for x in row.differences if x.kind == kind]
    return "-" if not sizes else f"{max(sizes):.1e}" if any(sizes) else "0"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
