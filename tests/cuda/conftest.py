import os

import pytest

import dpt
from collectives import gpus


@pytest.fixture
def gpu(pytestconfig):
    """For the cases that `test_backend.py` and `.ci/gpu` run in a job."""
    yield dpt.set_device("gpu")
    dpt.set_device("cpu")
    if "PYTEST_XDIST_WORKER" in os.environ:
        runtime = gpus.load_cupy().cuda.runtime
        try:
            runtime.deviceSynchronize()
        except runtime.CUDARuntimeError as error:
            # After a fault every call fails, so the next case needs a new process.
            pytestconfig.pluginmanager.getplugin("capturemanager").suspend_global_capture()
            os.write(2, f"The GPU has failed: {error}\n".encode())
            os._exit(1)
