"""A user's own `launch` or `collectives`, beside the script and on PYTHONPATH."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests import jobs

# `command` is also the name of one of the launcher's modules.
LAYOUTS = {
    "module": {"launch.py": "class command: OWNER = 'user'"},
    "package": {"launch/__init__.py": "", "launch/command.py": "OWNER = 'user'"},
    "folder": {"launch/command.py": "OWNER = 'user'"},
}
TRAIN = """
import sys
import numpy as np, dpt

def train():
    from launch import command
    total = dpt.data_parallel(lambda x: x.sum())(np.arange(4.0))
    return f"{command.OWNER} {total.item()}"

if __name__ == "__main__":
    results = dpt.distributed.spawn(train, nprocs=2) if sys.argv[1:] else [train()]
    sys.stdout.write("".join(f"{result}\\n" for result in results))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command among these files. The launcher starts as a fresh install would start it."""
    project = tomllib.loads((jobs.ROOT / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["dpt-launch"].split(":")
    launcher = [sys.executable, "-Pc", f"from {module} import {function}; {function}()"]

    def run(files, program, workers, way):
        for name, text in {"train.py": TRAIN, **files}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        command, variables = jobs.command(program, workers, way)
        if Path(command[0]).name == "dpt-launch":
            command[:1] = launcher
        variables = {**os.environ, **variables, "PYTHONPATH": f"{tmp_path}:{jobs.ROOT}"}
        options = {"capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, env=variables, cwd=tmp_path, check=False, **options)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "program", "way", "results"),
    [
        ("module", "train.py", "cpu_num", 1),
        ("module", "train.py spawn", "cpu_num", 2),
        ("module", "-m train", "mpi", 2),
        ("module", "train.py", "mpiexec", 2),
        ("package", "train.py", "shm", 2),
        ("folder", "train.py spawn", "cpu_num", 2),
        ("folder", "train.py", "mpi", 2),
    ],
)
def test_a_job_runs_and_imports_the_users_launch(layout, program, way, results, run):
    job = run(LAYOUTS[layout], program.split(), 2, way)
    assert (job.returncode, job.stdout.count("user 6.0\n")) == (0, results), job.stderr


def test_the_check_runs_beside_the_users_launch(run):
    job = run(LAYOUTS["package"], ["--check", "train.py"], 2, "shm")
    assert job.returncode == 0, job.stdout + job.stderr


def test_the_node_agent_runs_beside_the_users_launch(run):
    job = run(LAYOUTS["module"], ["--hosts", "localhost", "--dry-run", "train.py"], 1, "mpi")
    assert "host      localhost, usable cores" in job.stdout, job.stderr


@pytest.mark.parametrize(
    ("name", "way"), [("collectives.py", "cpu_num"), ("collectives/__init__.py", "shm")]
)
def test_the_users_collectives_is_named_and_not_run(name, way, run, tmp_path):
    job = run({name: "print('ran')"}, ["train.py"], 2, way)
    assert (job.returncode, job.stdout) == (1, "")
    assert f"{tmp_path / name} hides dpt's package `collectives`" in job.stderr
