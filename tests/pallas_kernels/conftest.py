import contextlib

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


@contextlib.contextmanager
def interpreted_without_races(capfd):
    """Kernels run in the CPU interpreter. A race that it prints, rather than raises, fails too."""
    with pallas_kernels.interpret():
        yield
    output = "".join(capfd.readouterr())
    assert "RACE DETECTED" not in output, output


@pytest.fixture
def interpreted(capfd):
    with interpreted_without_races(capfd):
        yield


@pytest.fixture
def place(request):
    if request.param == "interpreted":
        request.getfixturevalue("interpreted")
