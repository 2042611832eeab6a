"""The allocation of workers: how many each host runs, and on which kind of device."""

import socket
from collections.abc import Mapping
from typing import Any

from collectives import cores, environment

from ..mpiexec import LaunchError
from ..remote import agent
from .hostlist import Slots
from .job_spec import Host

COUNTS_BY_NAME = ("auto", "cpu", "gpu")


def number_in(count: str | None) -> int | None:
    """The workers that the text of -n asks for, unless it leaves them to be counted."""
    return None if count in (None, *COUNTS_BY_NAME) else cores.parse_worker_count(str(count), "-n")


def needs_gpus(device: str, count: str | None) -> bool:
    return device != "cpu" or count == "gpu"


def require_slots(slots: Slots, count: str | None) -> None:
    asked = number_in(count)
    for name, most in slots.items():
        if asked and most and asked > most:
            raise ValueError(
                f"-n counts the workers on each host, and {asked} is more than the {most} that "
                f"{name} has slots for. Leave it out to fill every slot."
            )


def allocate_here(count: str | None, device: str) -> list[Host]:
    found = {socket.gethostname(): agent.survey([], needs_gpus(device, count))}
    return allocate(found, {}, count, device)


def allocate(found: Mapping[str, Any], slots: Slots, count: str | None, device: str) -> list[Host]:
    """`found` has what `agent.survey` found on each host, and `count` is the text of -n."""
    _check_findings(found, device == "gpu" or count == "gpu", is_named=bool(slots))

    asked, shards, hosts = number_in(count), cores.bitwise_shards(), []
    fair_share = max(1, (shards or cores.MOST_WORKERS) // len(found))
    for name, has in found.items():
        most, gpus = slots.get(name), has["gpus"] if device != "cpu" else 0
        is_counted = count in COUNTS_BY_NAME
        if is_counted or not (workers := asked or most or (None if gpus else cores.cpu_num())):
            units = {"cpu": has["cores"], "gpu": has["gpus"]}.get(str(count), gpus or has["cores"])
            workers = min(units, most or units, fair_share)
        if gpus and workers > gpus and not environment.may_share_gpu():
            raise ValueError(
                f"{workers} workers need a GPU each, but the number visible on {name} is {gpus}. "
                f"Pass -n {gpus}, or list more in CUDA_VISIBLE_DEVICES."
            )
        hosts.append(Host(name, workers, has["cores"], gpus))
    _check_total(sum(host.workers for host in hosts), shards)
    return hosts


def _check_findings(found: Mapping[str, Any], must_have_gpus: bool, is_named: bool) -> None:
    must_have_gpus |= any(has["gpus"] for has in found.values())
    for name, has in found.items():
        if has["missing"]:
            raise LaunchError(
                f"host {name} has no {has['missing'][0]}. "
                "All hosts need the working folder and the script at the same paths."
            )
        if must_have_gpus and not has["gpus"]:
            raise ValueError(f"host {name}: " * is_named + has["why_no_gpus"])


def _check_total(workers: int, shards: int | None) -> None:
    if workers > cores.MOST_WORKERS:
        raise ValueError(f"a job can have at most {cores.MOST_WORKERS} workers, not {workers}.")
    if shards and workers > shards:
        raise ValueError(
            f"bitwise mode with {shards} shards allows at most {shards} workers, not {workers}. "
            f"Lower -n, or raise --bitwise-shards ({cores.BITWISE_SHARDS})."
        )
