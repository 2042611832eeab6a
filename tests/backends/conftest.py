import pytest

from dpt.tensor.eager import array_kernels_only


@pytest.fixture(autouse=True)
def eager_code_on_numpy():
    """These tests hold kernels to eager code, which must not use the same kernels."""
    with array_kernels_only():
        yield
