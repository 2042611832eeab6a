import gc
import os
import re

import pytest

import dpt

# Without bytecode, each of the many workers that tests start would compile dpt anew.
for name in ("CPU_NUM", "DPT_BITWISE_SHARDS", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(name, None)


# Elsewhere, a test's job under MPI repeats its job over shared memory.
_USUAL_RUN_USES_MPI = (
    *("tests/collectives/", "tests/launch/"),
    *("tests/runtime/test_launched.py", "tests/examples/test_training.py"),
)


def pytest_itemcollected(item):
    uses_mpi = "mpi" in re.findall(r"[a-z]+", item.name.partition("[")[2])
    if uses_mpi and not item.nodeid.startswith(_USUAL_RUN_USES_MPI):
        item.add_marker("slow")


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
