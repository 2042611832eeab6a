"""dpt-launch --check: runs a script eagerly and in parallel, and prints the verdict."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..planning.job_spec import JobSpec
from ..running.job import run_job

DEFAULT_STEPS = 10
VERDICT = "verdict.json"
"""In the check's folder: {"passed": bool, "text": str, "steps_to_repeat": int}."""
_WORKER = "dpt.testing.worker"
_LINES_SHOWN = 40


class _RunError(Exception):
    """A run of the script did not get to its verdict."""


def run_check(spec: JobSpec, steps: int) -> int:
    with tempfile.TemporaryDirectory(prefix="dpt-check-") as name:
        try:
            verdict = _compare(spec, Path(name), steps, "own")
        except _RunError as error:
            print(f"FAILED: {error}.")
            return 1
        if count := verdict["steps_to_repeat"]:
            print("Repeating doubtful steps in float64.", file=sys.stderr)
            try:
                verdict = _compare(spec, Path(name), count, "float64")
            except _RunError as error:
                print(f"Doubtful steps could not be repeated in float64: {error}.")
        print(verdict["text"])
        return 0 if verdict["passed"] else 1


def _compare(spec: JobSpec, folder: Path, steps: int, precision: str) -> dict[str, Any]:
    runs = [
        ("eager", 1, "shm", "the eager run on one worker"),
        ("parallel", spec.workers, spec.backend, f"the run with -n {spec.workers}"),
    ]
    for role, size, backend, title in runs:
        log = folder / f"{role}-{precision}.log"
        (folder / VERDICT).unlink(missing_ok=True)
        with _redirected(log):
            worker = ["-m", _WORKER, role, precision, str(folder), str(steps), *spec.program]
            hosts = [replace(spec.hosts[0], workers=size)]
            job = replace(spec, program=worker, hosts=hosts, backend=backend, max_restarts=0)
            status = run_job(job)
        if status or not (folder / VERDICT).exists():
            _show(log, title)
            how = f"ended with status {status}" if status else "left without finishing"
            raise _RunError(f"{title} {how}")
        verdict = json.loads((folder / VERDICT).read_text())
        if not (verdict["passed"] or verdict["steps_to_repeat"]):
            _show(log, title)
            break
    return verdict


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
