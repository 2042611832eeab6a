import pytest

from dpt.ir.op import REGISTRY
from tests.cpp_extension.declared import LANGUAGES


@pytest.fixture(autouse=True)
def no_ops_left_behind():
    """Other tests draw ops from the registry."""
    yield
    for name in [name for name in REGISTRY if name.startswith("custom.")]:
        del REGISTRY[name]


@pytest.fixture(params=LANGUAGES)
def ops(request):
    return request.param()
