import pytest

from tests.cpp_extension.declared import LANGUAGES


@pytest.fixture(params=LANGUAGES)
def ops(request):
    return request.param()
