import pytest

import dpt


@pytest.fixture
def gpu():
    """For the cases that `test_backend.py` runs in a job."""
    yield dpt.set_device("gpu")
    dpt.set_device("cpu")
