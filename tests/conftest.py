import gc
import os

import pytest

import dpt

# Without bytecode, each of the many workers that tests start would compile dpt anew.
for name in ("CPU_NUM", "DPT_BITWISE_SHARDS", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(name, None)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all that pytest has loaded


@pytest.fixture(autouse=True)
def fresh_state():
    """Each test starts eagerly, in float32, with seed 0 and its own programs, scope and names."""
    static = dpt.static
    dpt.seed(0)
    with (
        static.program_guard(static.Program(), static.Program()),
        static.scope_guard(static.Scope()),
        dpt.unique_name.guard(),
    ):
        yield
    dpt.disable_static()
    dpt.set_default_dtype("float32")
