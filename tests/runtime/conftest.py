import pytest

from dpt.runtime.tracing.cache import TraceCache


@pytest.fixture
def traces(monkeypatch):
    """Grows by one with each trace, without the step's body having to count."""
    made, add = [], TraceCache.add
    monkeypatch.setattr(TraceCache, "add", lambda *a: made.append(1) or add(*a))
    return made
