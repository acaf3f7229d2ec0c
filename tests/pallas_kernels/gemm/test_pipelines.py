"""A small case of every kind of GEMM pipeline, for the interpreter and for a GPU."""

import dataclasses
import importlib

import numpy as np
import pytest

import jquant
from pallas_kernels.gemm.config import Config
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error

# (kernel, M, K, N, bits, group size, config). No size is a multiple of what a block takes.
# The scaled case has one block: the interpreter sees races between two blocks' registers.
PIPELINES = {
    "split K, topped up": ("sm90", 3, 640, 64, 4, 32, Config(split=2, stages=2)),
    "persistent": (
        *("sm90", 13, 320, 192, 3, 128),
        Config(16, k_tiles=2, stages=3, producer=True, blocks=2),
    ),
    "two workers along K": (
        *("sm90", 20, 640, 64, 8, 64),
        Config(24, "wgmma", k_workers=2, stages=2, producer=True),
    ),
    "scaled": (
        *("sm90", 91, 200, 192, 2, 16),
        Config(88, "wgmma_scaled", n_workers=2, stages=2, producer=True, blocks=1, columns=2),
    ),
    "uneven columns": (
        *("sm90", 3, 256, 320, 4, 128),
        Config(n_workers=2, producer=True, blocks=2, columns=3),
    ),
    "scaled, split K": (
        *("sm90", 20, 900, 64, 4, 128),
        Config(24, "wgmma_scaled", k_workers=2, split=2, producer=True),
    ),
    "two segments": (
        *("sm90", 40, 384, 64, 4, 128),
        Config(40, "wgmma", producer=True, segment=2),
    ),
    "sm80": ("sm80", 11, 700, 130, 4, 64, Config(n_tiles=2, k_workers=2, stages=2)),
    "sm80, split K": ("sm80", 1, 384, 64, 4, 128, Config(stages=4, split=2)),
}


FINE = Config(80, "wgmma_scaled", 4, stages=3, producer=True, piece=32, fine=True)


@interpreted_and_on_gpu
@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name, place):
    check_pipeline(*PIPELINES[name])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [{"shares_tile": True}, {"n_workers": 3, "shares_tile": True}, {"blocks": 2, "columns": 3}],
)
def test_pipeline_with_fine_products(changes):
    check_pipeline("sm90", 75, 600, 700, 4, 128, dataclasses.replace(FINE, **changes))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("group_size", "config"),
    [
        (128, Config(72, "wgmma_scaled", split=2)),
        (128, Config(80, "wgmma_scaled", 2, blocks=2)),
        (128, Config(72, "wgmma", 2, blocks=2, segment=2)),
        (32, Config(80, "wgmma", 2, blocks=2)),
        (16, Config(40, "wgmma", k_tiles=2, split=2)),
    ],
)
def test_pipeline_with_fine_products_for_one_or_two_workers(group_size, config):
    config = dataclasses.replace(config, stages=3, producer=True, fine=True)
    check_pipeline("sm90", 75, 1000, 300, 4, group_size, config)


def check_pipeline(kernel, m, k, n, bits, group_size, config):
    weight, x = random_weight(n, k, bits, group_size), random_activations(m, k, dtype="float16")
    w = weight.pack()
    gemm = importlib.import_module(f"pallas_kernels.gemm.{kernel}.kernel").gemm
    y = np.asarray(gemm(x, w._tiles_v1, w._packing.layout, config))[:, :n]
    assert relative_error(y, x.astype("f8") @ weight.exact().T) < TOLERANCE["float16"]


@pytest.mark.kernel
@pytest.mark.usefixtures("interpreted")
def test_matmul_with_act_order():
    weight = random_weight(70, 192, group_size=64, order="shuffled")
    x = random_activations(2, 192, dtype="bfloat16")
    y = jquant.matmul(x, weight.pack().T, implementation="mosaic_gpu")
    assert relative_error(y, x.astype("f8") @ weight.exact().T) < TOLERANCE["bfloat16"]
