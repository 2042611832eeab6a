"""dpt-launch --doctor: what this installation has, and whether each backend works."""

import os
import subprocess
import sys

from collectives import environment

_LAUNCHER = "dpt_launch.__main__"
_SECONDS = 120


def run_doctor() -> int:
    """Returns 1 if something is there but broken. What is merely absent is only reported."""
    print(f"{'python':<9} {sys.version.split()[0]} ({sys.executable})")
    found = {}
    for part in ("compiler", "blas", "mpi", "gpus"):
        found[part], text = _probe([], part)
        print(f"{part:<9} {text if found[part] else f'not usable: {text}'}", flush=True)
    is_healthy = True
    for backend in environment.BACKENDS:
        needed = {"mpi": "mpi", "nccl": "gpus"}.get(backend)
        if needed and not found[needed]:
            verdict = "not tried"
        else:
            options = ["--device", "gpu"] if needed == "gpus" else ["--device", "cpu", "-n", "2"]
            works, text = _probe(["-m", _LAUNCHER, "--backend", backend, *options], "all_reduce")
            verdict = text if works else f"FAILED: {text}"
            is_healthy &= works
        print(f"{'all-reduce on ' + backend:<19} {verdict}", flush=True)
    return 0 if is_healthy else 1


def _probe(launcher: list[str], part: str) -> tuple[bool, str]:
    """In a process of its own, since a broken library may crash or hang as it loads."""
    try:
        run = subprocess.run(
            [sys.executable, *launcher, "-m", "dpt.testing.doctor", part],
            env={name: value for name, value in os.environ.items() if name != "CPU_NUM"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_SECONDS} s"
    if run.returncode == 0:
        return True, run.stdout.strip()
    return False, "\n    ".join(run.stderr.splitlines()[-3:]) or f"status {run.returncode}"
