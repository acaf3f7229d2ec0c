import functools

import pytest

import jquant


@pytest.fixture(
    params=[
        "xla",
        pytest.param("kernel", marks=pytest.mark.gpu),
        pytest.param("kernel without clusters", marks=pytest.mark.gpu),
    ]
)
def implementation(request):
    if request.param == "kernel without clusters":
        with jquant.gpu_target("sm_80"):
            yield "mosaic_gpu"
    else:
        yield "xla" if request.param == "xla" else "mosaic_gpu"


@pytest.fixture
def sample(implementation):
    return functools.partial(jquant.sample, implementation=implementation)
