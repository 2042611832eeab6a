"""Worker counts, and how many threads each worker may use."""

import os

from collectives import environment
from collectives.cores import THREAD_VARIABLES as THREAD_VARIABLES
from collectives.cores import has_thread_count
from collectives.cores import usable_cores as usable_cores

MOST_WORKERS = 1024
BITWISE_SHARDS = "DPT_BITWISE_SHARDS"


def parse_worker_count(text: str, origin: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= MOST_WORKERS:
        raise ValueError(
            f"{origin} must be a whole number of workers from 1 to {MOST_WORKERS}, not {text!r}."
        )
    return int(text)


def cpu_num() -> int | None:
    """The worker count that CPU_NUM asks for, if it is set."""
    text = environment.cpu_num()
    return parse_worker_count(text, "CPU_NUM") if text else None


def bitwise_shards() -> int | None:
    """The fixed number of shards that bitwise mode cuts each batch into, if it is on."""
    text = os.environ.get(BITWISE_SHARDS, "")
    return parse_worker_count(text, BITWISE_SHARDS) if text.strip() else None


def threads_per_worker(workers: int, cores: int | None = None) -> int | None:
    """Each worker's share of the cores, or None if the user has set a thread count."""
    if has_thread_count():
        return None
    return max(1, (cores or usable_cores()) // workers)


def thread_variables(threads: int | None) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else {}
