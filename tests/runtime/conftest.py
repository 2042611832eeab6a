import pytest

from dpt.runtime.data_parallel import DataParallel


@pytest.fixture
def traces(monkeypatch):
    """Grows by one with each trace, without the step's body having to count."""
    made, remember = [], DataParallel._remember
    monkeypatch.setattr(DataParallel, "_remember", lambda *a: (made.append(1), remember(*a)))
    return made
