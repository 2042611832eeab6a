import pytest

from dpt.runtime.workers import signals


@pytest.fixture(autouse=True)
def default_signal_handlers():
    yield
    signals.stop_listening()
