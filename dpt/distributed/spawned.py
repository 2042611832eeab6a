"""A worker of `spawn`: it calls the function, and leaves the outcome in the caller's folder."""

import os
import pickle
import sys
import threading
import traceback
from pathlib import Path

import cloudpickle
import psutil

from dpt.distributed.spawning import TASK
from dpt.distributed.world import get_rank


def main(folder: Path, caller: psutil.Process) -> None:
    threading.Thread(target=_end_with, args=[caller], daemon=True).start()
    try:
        function, arguments = pickle.loads((folder / TASK).read_bytes())
        _leave(folder, "result", cloudpickle.dumps(function(*arguments)))
    except Exception as error:  # whatever it is, the caller raises it
        _leave(folder, "error", _pickled(error))
        sys.exit(1)


def _end_with(caller: psutil.Process) -> None:
    caller.wait()
    os._exit(1)


def _leave(folder: Path, kind: str, data: bytes) -> None:
    """Whole or not at all, since a peer's failure may end this process at any moment."""
    partial = folder / f"partial-{get_rank()}"
    partial.write_bytes(data)
    partial.rename(folder / f"{kind}-{get_rank()}")


def _pickled(error: Exception) -> bytes:
    note = f"Raised on rank {get_rank()}:\n{''.join(traceback.format_exception(error))}"
    error.add_note(note)
    try:
        pickle.loads(data := cloudpickle.dumps(error))
    except (pickle.PickleError, TypeError, AttributeError):
        return pickle.dumps(RuntimeError(note))
    return data


if __name__ == "__main__":
    main(Path(sys.argv[1]), psutil.Process(int(sys.argv[2])))
