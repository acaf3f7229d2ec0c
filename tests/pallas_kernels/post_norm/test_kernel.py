import functools

import numpy as np
import pytest

from pallas_kernels import PostNorm, add_normed_row
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support.machine_code import check, compile_kernels
from tests.support.weights import TOLERANCE, random_activations, relative_error

by_name = functools.partial(add_normed_row, implementation="mosaic_gpu")


@interpreted_and_on_gpu
@pytest.mark.parametrize(("size", "factor", "offset"), [(5376, 0.75, 0.0), (1152, None, 1.0)])
def test_pipeline(size, factor, offset, place):
    x, y, weight = random_activations(3, size, dtype="bfloat16")
    norm = PostNorm(weight, factor and np.full(1, factor, x.dtype), 0.5, offset)
    found = by_name(x[None], y[None], norm)
    x, y, weight = (each.astype("f8") for each in (x, y, weight))
    exact = (x + y / np.sqrt(np.mean(y**2) + 0.5) * (weight + offset)) * (factor or 1)
    assert relative_error(found[0], exact) < TOLERANCE["bfloat16"]


@pytest.mark.kernel
def test_machine_code():
    row = np.ones(8192, np.float16)
    check(compile_kernels(by_name, row, row, PostNorm(row, row[:1], 1e-6, 1.0)))
