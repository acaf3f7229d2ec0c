"""One float weight in each dialect, written field by field with none of jquant's code.

Nearly all have the shape of the goldens' ``k_proj``, so that they share its compiled programs.
"""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.checkpoints import LAYER, ct_group, ct_settings, named, write
from tests.support.floats import E4M3, VALUES, random_floats

N, K = 64, 128
FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
STATE = "weight.quant_state.bitsandbytes__nf4"
ONE = np.float32(1)
# bitsandbytes' own float32 table.
NF4 = np.float32(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ]
)


class Stored(NamedTuple):
    """A module's tensors by part, its weight in float64, and the checkpoint's settings."""

    parts: dict
    exact: np.ndarray
    settings: dict

    def write(self, folder, **changes):
        """`changes` replace or add parts. None removes one."""
        parts = {part: t for part, t in (self.parts | changes).items() if t is not None}
        return write(folder, named(LAYER, parts), self.settings)


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def ct_floats(format, bits, strategy, group_size=None, **more):
    weights = {"type": "float", "strategy": strategy, "symmetric": True} | more
    group = ct_group(bits=bits, group_size=group_size, **weights)
    return ct_settings(group | {"input_activations": {"num_bits": 8}}, format=format)


def _per_weight(grid, rows, columns):
    return np.float64(grid).repeat(rows, 0).repeat(columns, 1)[:N, :K]


def fp8(settings, rows=N, columns=K, *, part="weight_scale", shape=None, exponents=None, **more):
    """`exponents` is the dtype of scales that are powers of two."""
    codes, rng = random_floats(N, K, "fp8").codes, np.random.default_rng(1)
    size = -(-N // rows), -(-K // columns)
    scales = grid = rng.uniform(1e-3, 2e-3, size).astype(np.float32)
    if exponents:
        powers = rng.integers(115, 125, size, np.uint8)
        scales, grid = powers.view(exponents), 2.0 ** (powers - 127.0)
    scales = scales.reshape(size if shape is None else shape)
    parts = {"weight": codes.view(ml_dtypes.float8_e4m3fn), part: scales}
    return Stored(parts | more, E4M3[codes] * _per_weight(grid, rows, columns), settings)


def int8(bits, strategy):
    """Asymmetric, with the extreme codes and zero points."""
    rng, rows, half = np.random.default_rng(2), 1 if strategy == "tensor" else N, 2 ** (bits - 1)
    codes, zeros = (rng.integers(-half, half, shape, np.int8) for shape in ((N, K), (rows, 1)))
    zeros[0], zeros[-1] = half - 1, -half
    scales = rng.uniform(0.01, 0.02, (rows, 1)).astype(np.float16)
    shape = (1,) if strategy == "tensor" else (N, 1)
    parts = {"weight_scale": scales.reshape(shape), "weight_zero_point": zeros.reshape(shape)}
    group = ct_group(bits=bits, group_size=None, strategy=strategy)
    settings = ct_settings(group, format="int-quantized")
    return Stored(parts | {"weight": codes}, (np.float64(codes) - zeros) * scales, settings)


def fp4(settings, encoding="nvfp4", **more):
    w = random_floats(N, K, encoding)
    codes = w.codes[:, ::2] + 16 * w.codes[:, 1::2]
    if encoding == "mxfp4":
        parts = {"weight_packed": codes, "weight_scale": w.scales.view(np.uint8)}
        return Stored(parts | more, w.exact(), settings)
    if "quant_algo" in settings:
        w.global_scale = np.float32(0.00023)  # It is no float32's reciprocal.
        parts = {"weight": codes, "weight_scale_2": w.global_scale}
    else:
        w.global_scale = 1 / 3001
        parts = {"weight_packed": codes, "weight_global_scale": np.float32([3001])}
    return Stored(parts | {"weight_scale": w.scales} | more, w.exact(), settings)


def as_state(**fields):
    return np.frombuffer(json.dumps({"quant_type": "nf4"} | fields).encode(), np.uint8)


def nf4(n=N, k=K, block=64, storage="uint8", nested_block=None):
    rng, blocks = np.random.default_rng(3), -(-n * k // block)
    codes = rng.integers(0, 16, n * k + n * k % 2, np.uint8)
    parts = {"weight": (16 * codes[::2] + codes[1::2]).view(storage)[:, None]}
    state = {"shape": [n, k], "blocksize": block}
    scales = absmax = rng.uniform(0.1, 0.2, blocks).astype(np.float32)
    if nested_block:
        absmax, levels = rng.integers(0, 256, blocks, np.uint8), np.linspace(-1, 1, 256, dtype="f")
        factors = rng.uniform(0.02, 0.05, -(-blocks // nested_block)).astype(np.float32)
        scales = np.float64(levels)[absmax] * factors.repeat(nested_block)[:blocks] + 0.15
        parts |= {"weight.nested_absmax": factors, "weight.nested_quant_map": levels}
        state |= {"nested_blocksize": nested_block, "nested_offset": 0.15}
    parts |= {"weight.absmax": absmax, "weight.quant_map": NF4, STATE: as_state(**state)}
    exact = VALUES["nf4"][codes[: n * k]] * scales.repeat(block)[: n * k]
    return Stored(parts, exact.reshape(n, k), BNB)


def _blocks(rows, columns, **more):
    return FP8 | {"weight_block_size": [rows, columns]} | more


_INV = {"part": "weight_scale_inv"}
_UE8M0 = _blocks(24, 48, scale_fmt="ue8m0")
_CT_BLOCKS = ct_floats("float-quantized", 8, "block", block_structure=[24, 48])
_BY_LAYER = modelopt("MIXED_PRECISION", quantized_layers={LAYER: {"quant_algo": "NVFP4"}})
DIALECTS = {
    "fp8 per tensor": fp8(FP8, shape=(), input_scale=ONE, k_scale=ONE),
    "fp8 per tensor inv": fp8(FP8, shape=(1,), **_INV, activation_scale=ONE),
    "fp8 short blocks": fp8(_blocks(24, 48), 24, 48, **_INV),
    "fp8 e8m0": fp8(_UE8M0, 24, 48, **_INV, exponents=ml_dtypes.float8_e8m0fnu),
    "fp8 e8m0 bytes": fp8(_UE8M0, 24, 48, **_INV, exponents=np.uint8),
    "ct tensor": fp8(ct_floats("float-quantized", 8, "tensor"), shape=(1,), input_scale=ONE),
    "ct channel": fp8(ct_floats("naive-quantized", 8, "channel"), 1),
    "ct group": fp8(ct_floats("float-quantized", 8, "group", 64), 1, 64),
    "ct block": fp8(_CT_BLOCKS, 24, 48),
    "ct int8 channel": int8(8, "channel"),
    "ct int8 tensor": int8(8, "tensor"),
    "ct int4 in bytes": int8(4, "channel"),
    "ct nvfp4": fp4(ct_floats("nvfp4-pack-quantized", 4, "tensor_group", 16)),
    "ct mxfp4": fp4(ct_floats("mxfp4-pack-quantized", 4, "group", 32), "mxfp4"),
    "ct mixed with no formats": fp4(ct_floats("mixed-precision", 4, "group", 32), "mxfp4"),
    "modelopt channel": fp8(modelopt("FP8_PER_CHANNEL_PER_TOKEN"), 1, shape=(N,)),
    "modelopt block": fp8(modelopt("fp8_pb_wo"), 128, 128, shape=(1, 1, 1, 1)),
    "modelopt w4a16": fp4(modelopt("W4A16_NVFP4", group_size=16)),
    "modelopt mixed": fp4(_BY_LAYER, input_scale=ONE),
    "modelopt mixed, not listed": fp8(modelopt("MIXED_PRECISION"), 1, shape=(N,)),
    "nf4": nf4(),
    "nf4 as bfloat16, nested": nf4(storage=ml_dtypes.bfloat16, nested_block=48),
    "nf4 blocks longer than a row": nf4(block=192),
    "nf4 odd rows": nf4(3, 7),
}
