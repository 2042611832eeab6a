import pytest


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "saved" / "model"
