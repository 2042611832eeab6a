"""Where CUDA tests run: on the stand-in for CuPy, on CuPy over a stubbed driver, or on a GPU.

One process cannot hold two of them, so tests run jobs: `jobs.run(program, env=machine.env())`.
"""

import functools
import importlib.util
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.jobs import ROOT

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Machine:
    folder: str | None
    """The one whose `cupy` hides the installed one."""

    @property
    def is_real(self):
        return self.folder is None

    def env(self, **variables):
        """The variables of a job. Asking for a machine that is not to be had skips the test."""
        if self is STANDIN:
            cards = os.environ.get("STANDIN_GPUS", "4")
            chosen = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(int(cards))))}
        elif self is STUBBED:
            if not importlib.util.find_spec("cupy_backends"):
                pytest.skip("the test-cuda extra is not installed")
            # A call that is not stubbed must not reach a real card.
            chosen = {"CUDA_VISIBLE_DEVICES": "", "DPT_SHARE_GPU": "1", "CUPY_NVRTC_USE_PCH": "1"}
        elif reason := why_no_gpu():
            pytest.skip(reason)
        else:
            chosen = {"DPT_SHARE_GPU": "1"}
        if self.folder:
            chosen["PYTHONPATH"] = os.pathsep.join([str(HERE / self.folder), str(ROOT)])
        return chosen | {name: str(value) for name, value in variables.items()}


STANDIN, STUBBED, REAL = Machine("standin"), Machine("stubbed"), Machine(None)
MACHINES = [
    pytest.param(STANDIN, id="standin"),
    pytest.param(REAL, id="gpu", marks=pytest.mark.gpu),
]
"""Those that compute values, for `parametrize("machine", MACHINES)` or a fixture's `params`."""


def runs_kernels():
    """For a case to ask, within its job."""
    return "tests.cuda.stubbed.driver" not in sys.modules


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
