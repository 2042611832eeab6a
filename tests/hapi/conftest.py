from tests.checkpoint.conftest import default_signal_handlers  # noqa: F401
