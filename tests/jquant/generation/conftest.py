import pytest

from tests.jquant.generation import shared


@pytest.fixture
def model():
    return shared.tiny_model()
