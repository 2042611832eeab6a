"""Where CUDA tests run: on the stand-in for CuPy, or on a real GPU.

One process cannot hold both, so tests run jobs: `jobs.run(program, env=machine.env())`.
"""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.jobs import ROOT

STANDIN_FOLDER = Path(__file__).resolve().parent / "standin"


@dataclass(frozen=True)
class Machine:
    is_real: bool

    def env(self, **variables):
        """The variables of a job. Asking for a real GPU where there is none skips the test."""
        if not self.is_real:
            cards = os.environ.get("STANDIN_GPUS", "4")
            chosen = {
                "PYTHONPATH": os.pathsep.join([str(STANDIN_FOLDER), str(ROOT)]),
                "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(int(cards)))),
            }
        elif reason := why_no_gpu():
            pytest.skip(reason)
        else:
            chosen = {"DPT_SHARE_GPU": "1"}
        return chosen | {name: str(value) for name, value in variables.items()}


STANDIN, REAL = Machine(is_real=False), Machine(is_real=True)
MACHINES = [
    pytest.param(STANDIN, id="standin"),
    pytest.param(REAL, id="gpu", marks=pytest.mark.gpu),
]
"""For `parametrize("machine", MACHINES)`, or a fixture's `params`."""


@functools.cache
def why_no_gpu():
    """Asked in another process, because a process that has started CUDA must not fork."""
    probe = subprocess.run(
        [sys.executable, "-c", "from collectives import gpus; gpus.count()"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    return probe.stderr.splitlines()[-1] if probe.returncode else None
