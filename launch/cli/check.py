"""dpt-launch --check: runs a script twice, and prints the verdict that its second run leaves."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..planning.job_spec import JobSpec
from ..running.job import run_job

DEFAULT_STEPS = 10
VERDICT = "verdict.json"
"""In the check's folder: {"passed": bool, "text": str}."""
_WORKER = "dpt.testing.worker"
_LINES_SHOWN = 40


def run_check(spec: JobSpec, steps: int) -> int:
    runs = [
        ("eager", 1, "shm", "the eager run on one worker"),
        ("parallel", spec.workers, spec.backend, f"the run with -n {spec.workers}"),
    ]
    with tempfile.TemporaryDirectory(prefix="dpt-check-") as folder:
        for role, size, backend, title in runs:
            log = Path(folder, f"{role}.log")
            with _redirected(log):
                worker = ["-m", _WORKER, role, folder, str(steps), *spec.program]
                hosts = [replace(spec.hosts[0], workers=size)]
                job = replace(spec, program=worker, hosts=hosts, backend=backend, max_restarts=0)
                status = run_job(job)
            if status or not Path(folder, role, VERDICT).exists():
                _show(log, title)
                how = f"ended with status {status}" if status else "left without finishing"
                print(f"FAILED: {title} {how}.")
                return 1
            verdict = json.loads(Path(folder, role, VERDICT).read_text())
            if not verdict["passed"]:
                _show(log, title)
                break
        print(verdict["text"])
        return 0 if verdict["passed"] else 1


@contextlib.contextmanager
def _redirected(log: Path) -> Iterator[None]:
    """Output goes to `log`. Input is empty, since both runs must read the same."""
    saved = [os.dup(stream) for stream in range(3)]
    with open(os.devnull, "rb") as nothing, log.open("ab") as output:
        for stream, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), stream)
    try:
        yield
    finally:
        sys.stderr.flush()
        for stream, original in enumerate(saved):
            os.dup2(original, stream)
            os.close(original)


def _show(log: Path, title: str) -> None:
    if lines := log.read_text(errors="replace").splitlines()[-_LINES_SHOWN:]:
        print(f"The last output of {title}:", *lines, "", sep="\n", file=sys.stderr)
