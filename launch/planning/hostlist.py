"""The host list of a job, read from --hosts or --hostfile."""

import re
from collections.abc import Iterable
from pathlib import Path

from collectives import cores

Slots = dict[str, int | None]
"""How many workers each host may run, in order of first mention. None leaves it to the host."""

_LARGEST_FILE = 2**20
# mpiexec hands a name to ssh and to a shell, so it must be one that neither can read otherwise.
_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_ENTRY = re.compile(
    r"(?P<name>[^\s:]+)"
    r"(?:(?: ?: ?| slots ?= ?| )(?P<slots>[-+]?\d{1,9}))?"
    r"(?: max[-_]slots ?= ?\d+)?",
    re.IGNORECASE,
)


def parse_hosts(text: str) -> Slots:
    return _gather((("--hosts", entry) for entry in text.split(",")), "--hosts")


def read_hostfile(path: Path) -> Slots:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot read the host file {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise ValueError(f"the host file {path} is not UTF-8 text. Save it as that.") from error
    if len(text) > _LARGEST_FILE:
        raise ValueError(f"{path} is larger than 1 MiB, which is too large for a host file.")
    lines = enumerate(text.split("\n"), 1)
    return _gather(((f"{path}, line {n}", line.partition("#")[0]) for n, line in lines), str(path))


def _gather(entries: Iterable[tuple[str, str]], source: str) -> Slots:
    mentions: dict[str, list[int | None]] = {}
    spellings: dict[str, str] = {}
    for origin, entry in entries:
        if words := entry.split():
            name, slots = _parse(" ".join(words), origin)
            mentions.setdefault(spellings.setdefault(name.lower(), name), []).append(slots)
    if not mentions:
        raise ValueError(f"{source} names no host.")
    if len(mentions) > cores.MOST_WORKERS:
        raise ValueError(f"{source} names {len(mentions)} hosts; {cores.MOST_WORKERS} is the most.")
    if all(len(counts) == 1 for counts in mentions.values()):
        return {name: counts[0] for name, counts in mentions.items()}
    # As PBS writes it: a line for each slot.
    return {name: sum(count or 1 for count in counts) for name, counts in mentions.items()}


def _parse(entry: str, origin: str) -> tuple[str, int | None]:
    match = _ENTRY.fullmatch(entry)
    if not match or not _NAME.fullmatch(match["name"]):
        raise ValueError(
            f"{origin}: cannot read {entry[:80]!r}. Write `host`, `host:4` or `host slots=4`, "
            "with a name or IPv4 address; users and ports belong in ~/.ssh/config."
        )
    if match["slots"] is None:
        return match["name"], None
    return match["name"], cores.parse_worker_count(match["slots"], f"{origin}: the slot count")
