import contextlib
import os
import subprocess

import pytest

from tests import jobs


def pytest_configure(config):
    config.addinivalue_line("markers", "any_mpi: CI runs it against Open MPI too")


@pytest.fixture(params=jobs.LAUNCHED)
def backend(request):
    return request.param


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a program into the working directory. It begins with `rank` set."""
    monkeypatch.chdir(tmp_path)
    preamble = """
import os, signal, sys, time
rank = int(os.getenv("RANK") or os.getenv("PMI_RANK") or os.getenv("OMPI_COMM_WORLD_RANK", 0))
"""

    def write(source):
        (tmp_path / "program.py").write_text(preamble + source)
        return "program.py"

    return write


@pytest.fixture
def start():
    """Starts a launcher without waiting for it, and kills it if the test leaves it running."""
    with contextlib.ExitStack() as stack:

        def start(program, workers, backend, env=(), **options):
            arguments, extra = jobs.command(program, workers, backend)
            variables = {**os.environ, "PYTHONPATH": str(jobs.ROOT), **extra, **dict(env)}
            launcher = stack.enter_context(subprocess.Popen(arguments, env=variables, **options))
            stack.callback(launcher.kill)
            return launcher

        yield start
