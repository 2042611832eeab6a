"""What mpiexec starts for each rank. It runs the worker and reports to the launcher directly.

mpiexec would mix the ranks' lines, give none of them the terminal, and blur which rank failed and
how. This file imports only the standard library, since it stays alive beside its worker.
"""

import ctypes
import json
import os
import signal
import sys

WIRING = "DPT_LAUNCH_WIRING"
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _read_from(address: str, position: int) -> None:
    # Opening a named pipe would block if its writer has already finished.
    os.dup2(os.open(address, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK), 0)
    os.set_blocking(0, True)
    if position:
        os.lseek(0, position, os.SEEK_SET)


def main() -> None:
    die_with_parent()
    wiring = json.loads(os.environ.pop(WIRING))
    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    for stream, address in wiring["streams"][rank].items():
        os.dup2(os.open(address, os.O_WRONLY | os.O_NOCTTY), int(stream))
    if rank:
        _read_from(os.devnull, 0)
    elif wiring["input"]:
        _read_from(*wiring["input"])

    if (worker := os.fork()) == 0:
        die_with_parent()
        os.execv(sys.executable, [sys.executable, *wiring["program"]])
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with open(wiring["reports"], "w") as reports:
        reports.write(f"{rank} {status}\n")
    if status:
        signal.pause()  # the launcher stops the job, as it does without MPI


if __name__ == "__main__":
    main()
