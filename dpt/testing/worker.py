"""A worker of dpt-launch --check: runs the user's script, with the check in charge of its steps."""

import json
import os
import sys
from pathlib import Path

from dpt import files
from dpt.distributed import get_rank, get_world_size
from dpt.testing.runs import EagerRun, ParallelRun, Run
from dpt_launch.cli.check import VERDICT
from dpt_launch.worker.runner import run_program


def main() -> None:
    role, precision, folder, steps, *program = sys.argv[1:]
    in_float64 = precision == "float64"
    if not os.environ.get("PYTHONSAFEPATH"):
        del sys.path[0]  # -m put the working directory there, which a script does not search
    if role == "eager" and "CPU_NUM" in os.environ:
        os.environ["CPU_NUM"] = "1"  # a script may take its worker count from there
    run: Run
    if get_rank():  # steps start from rank 0's state, and their results are the same everywhere
        run = Run(int(steps), in_float64)
    elif role == "eager":
        run = EagerRun(int(steps), Path(folder), in_float64)
    else:
        run = ParallelRun(int(steps), Path(folder), get_world_size(), in_float64)
    process = os.getpid()
    with run.watching():
        try:
            run_program(program)
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise
    files.is_dry_run = True  # exit handlers must not write checkpoints either
    if get_rank() == 0 and os.getpid() == process:
        Path(folder, VERDICT).write_text(json.dumps(run.verdict()._asdict()))


if __name__ == "__main__":
    main()
