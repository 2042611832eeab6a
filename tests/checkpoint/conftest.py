import signal

import pytest

from dpt.runtime.workers import signals


@pytest.fixture(autouse=True)
def default_signal_handlers():
    yield
    signals.stop_listening()
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # some tests set a handler of their own
