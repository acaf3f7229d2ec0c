import pytest

import pallas_kernels

# For a test that asks for the fixture `place`.
interpreted_and_on_gpu = pytest.mark.parametrize(
    "place",
    [
        pytest.param("interpreted", marks=pytest.mark.kernel),
        pytest.param("on_gpu", marks=pytest.mark.gpu),
    ],
    indirect=True,
)


@pytest.fixture
def interpreted(capfd):
    """Kernels run in the CPU interpreter, and a race fails the test."""
    with pallas_kernels.interpret():
        yield
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@pytest.fixture
def place(request):
    if request.param == "interpreted":
        request.getfixturevalue("interpreted")
