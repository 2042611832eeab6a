"""MPI's loading and initialization, which waits for every rank."""

import contextlib
import ctypes
import math
import os
import threading
import time
from collections.abc import Iterator
from types import ModuleType

from collectives import environment
from collectives.handshake import CollectiveError
from collectives.health.status_page import IS_BLOCKED, page

_START_SECONDS = 10.0  # what MPI may need to start although no rank is late


def load_mpi() -> ModuleType:
    """Import mpi4py's MPI module, which loads the library."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CollectiveError(
            "No MPI library was found. Load your cluster's MPI, or `pip install mpich`."
        ) from error
    return MPI


def library_name() -> str:
    return " ".join(load_mpi().Get_library_version().splitlines()[0].split())


def start_mpi() -> ModuleType:
    """It waits for every rank, and only a launcher can tell that one will never come."""
    page.words[IS_BLOCKED] = True
    import mpi4py

    # Finalizing waits for every rank, so it must happen only once all of them are leaving.
    mpi4py.rc.initialize = mpi4py.rc.finalize = False
    os.environ.setdefault("MPIR_CVAR_SUPPRESS_ABORT_MESSAGE", "1")  # else it is said twice
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")  # or SIGHUP turns on its logging, even in nohup
    mpi = load_mpi()
    if not mpi.Is_initialized():
        level = getattr(mpi, f"THREAD_{mpi4py.rc.thread_level.upper()}")
        # mpi4py's own call holds the interpreter lock, so that no thread could report the wait.
        ctypes.CDLL(mpi.__file__).MPI_Init_thread(None, None, level, ctypes.byref(ctypes.c_int()))
        for communicator in (mpi.COMM_SELF, mpi.COMM_WORLD):
            communicator.Set_errhandler(mpi.ERRORS_RETURN)
    return mpi


@contextlib.contextmanager
def watched(rank: int) -> Iterator[None]:
    """Reports and limits a wait inside MPI's start, which no question or exception can reach."""
    is_over = threading.Event()
    limits = environment.stall_warning(), environment.timeout() or math.inf
    threading.Thread(target=_watch, args=(rank, is_over, *limits), daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _watch(rank: int, is_over: threading.Event, warning: float, timeout: float) -> None:
    start = time.monotonic()
    while not is_over.wait(start + _START_SECONDS + min(warning, timeout) - time.monotonic()):
        report = (
            f"dpt: rank {rank} has waited {time.monotonic() - start:.0f} s "
            "for a rank that has not reached its first step or collective"
        )
        if timeout <= warning:
            limit = f"the limit, from --timeout or {environment.TIMEOUT}, is {timeout:g} s"
            os.write(2, f"{report}, and gives up ({limit})\n".encode())
            os._exit(1)
        os.write(2, f"{report}\n".encode())
        warning *= 2
