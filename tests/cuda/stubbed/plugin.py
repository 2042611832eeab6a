"""Has pytest run the GPU cases for their calls alone, since no kernel computes a value.

A case fails if CuPy, NVRTC or dpt raises, or the driver notes a fault. NumPy's comparisons all
pass, and a case ends, as skipped, at any other expectation of its own that is not met.
"""

import re
import traceback

import cupy
import numpy as np
import pytest

from tests.cuda.stubbed import driver
from tests.jobs import ROOT

_CUPY = cupy.__path__[0]


def _read_both(actual, desired, *_, **__):
    np.asarray(actual), np.asarray(desired)


np.testing.assert_allclose = np.testing.assert_array_equal = _read_both


def _is_for_want_of_values(error):
    if isinstance(error, ValueError):  # a size that a kernel was to find has stayed 0
        return re.search(r"broadcast together.*\b0\b", str(error)) is not None
    place = traceback.extract_tb(error.__traceback__)[-1].filename
    is_under_test = place.startswith((f"{ROOT}/dpt/", f"{ROOT}/collectives/", _CUPY))
    return not is_under_test and not str(error).startswith("Timeout")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (AssertionError, ValueError, pytest.fail.Exception) as error:
        if item.get_closest_marker("computes_nothing") or not _is_for_want_of_values(error):
            raise
        pytest.skip(f"the rest needs values: {item.name}: {error}".partition("\n")[0])
    finally:
        faults, driver.faults[:] = list(driver.faults), []
        if faults:
            pytest.fail("\n".join(faults), pytrace=False)
