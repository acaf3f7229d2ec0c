"""Reading compressed-tensors' formats whose codes are bytes, as `byte_codes` describes.

    format                codes                 beside weight_scale
    float-quantized       weight, E4M3
    int-quantized         weight, signed int8   weight_zero_point, int8, if asymmetric
    nvfp4-pack-quantized  weight_packed         weight_global_scale, which divides
    mxfp4-pack-quantized  weight_packed

``naive-quantized`` is either of the first two.
"""

from typing import Any

import jax
import numpy as np

from jquant.array import QuantizedArray
from jquant.formats import byte_codes
from jquant.formats.compressed_tensors_schemes import Scheme
from jquant.formats.module import INDICES, SCALES, WEIGHT, Geometry, Module

CODES, SCALE, SHAPE = "weight_packed", "weight_scale", "weight_shape"
ZERO, G_IDX, GLOBAL_SCALE = "weight_zero_point", "weight_g_idx", "weight_global_scale"


def describe(module: Module, scheme: Scheme) -> Geometry:
    codes = WEIGHT if scheme.is_unpacked else CODES
    own = [GLOBAL_SCALE] * (scheme.encoding == "nvfp4")
    if scheme.encoding == "int":
        geometry = _describe_integers(module, scheme)
    elif scheme.encoding == "fp8":
        geometry = byte_codes.describe_fp8(module, SCALE, scheme.block)
    else:
        geometry = byte_codes.describe_fp4(module, CODES, SCALE, scheme.encoding)
    module.allow_only((codes, SCALE, SHAPE, ZERO, G_IDX, *own), scheme.layout)
    if own:
        byte_codes.check_global_scale(module, GLOBAL_SCALE)
    if G_IDX in module.parts or scheme.act_order:
        module.require(G_IDX, INDICES, geometry.in_features)
    return geometry


def decode(module: Module, scheme: Scheme) -> QuantizedArray:
    if scheme.encoding == "int":
        return _decode_integers(module, scheme)
    # Old versions stored these for every module, with values that change nothing.
    if ZERO in module.parts and module.read(ZERO).astype(np.float32).any():
        raise module.error(ZERO, f"is not zero, but {scheme.encoding} has no zero points")
    if G_IDX in module.parts and (module.read(G_IDX) != -1).any():
        raise module.error(G_IDX, f"gives an act-order, which {scheme.encoding} does not support")
    if scheme.encoding == "fp8":
        return byte_codes.decode_fp8(module, SCALE, scheme.block)
    factor = _read_factor(module) if scheme.encoding == "nvfp4" else None
    return byte_codes.decode_fp4(module, CODES, SCALE, scheme.encoding, factor)


def read_g_idx(module: Module, groups: int) -> np.ndarray | None:
    if G_IDX not in module.parts:
        return None
    g_idx = module.read(G_IDX)
    if (g_idx == -1).all():  # The tool stores -1 if it never chose an order.
        return None
    module.check_groups(G_IDX, g_idx, groups)
    return g_idx


def unsigned_zeros(module: Module, bits: int) -> np.ndarray:
    """Zero points that are stored as signed bytes."""
    stored = module.read(ZERO)
    zeros = stored.astype(np.int16) + 2 ** (bits - 1)
    if zeros.min() < 0 or zeros.max() >= 2**bits:
        raise module.error(
            ZERO, f"must hold {bits}-bit values; got {stored.min()} to {stored.max()}"
        )
    return zeros


def _describe_integers(module: Module, scheme: Scheme) -> Geometry:
    n, k = module.require(WEIGHT, ("int8",), None, None)
    byte_codes.check_per_block(module, SCALE, SCALES, scheme.block, n, k)
    if ZERO in module.parts or not scheme.symmetric:
        byte_codes.check_per_block(module, ZERO, ("int8",), scheme.block, n, k)
    act_order = scheme.act_order and scheme.block.grid(n, k)[1] > 1
    return Geometry(n, k, scheme.bits, scheme.group_size, act_order, group_rows=scheme.group_rows)


def _decode_integers(module: Module, scheme: Scheme) -> QuantizedArray:
    (n, k), block, bits = module.parts[WEIGHT].shape, scheme.block, scheme.bits
    scales = block.by_row(byte_codes.read_scales(module, SCALE), n, k)
    zeros = block.by_row(unsigned_zeros(module, bits), n, k) if ZERO in module.parts else None
    options: dict[str, Any] = {"bits": bits, "group_size": block.columns}
    options["g_idx"] = read_g_idx(module, scales.shape[1])
    signed = module.read(WEIGHT)
    if bits == 8:
        words = _add_128(byte_codes.as_words(signed))
        return QuantizedArray.from_words(words, scales, zeros, in_features=k, **options)
    with module.blaming(WEIGHT):
        codes = signed.view(np.uint8) + np.uint8(2 ** (bits - 1))
        return QuantizedArray.from_codes(codes, scales, zeros, **options)


@jax.jit
def _add_128(words: jax.Array) -> jax.Array:
    """Adds 128 to each signed byte, on the device."""
    return words ^ np.uint32(0x80808080)


def _read_factor(module: Module) -> np.float32:
    """The reciprocal of the global scale, or the exact factor that jquant noted beside it."""
    divisor = byte_codes.read_global_scale(module, GLOBAL_SCALE)
    if not np.isfinite(factor := reciprocal(divisor)):
        raise module.error(GLOBAL_SCALE, f"is {divisor}, which the scales cannot be divided by")
    neighbours = np.nextafter(factor, np.array([-np.inf, np.inf], np.float32))
    noted = (f for f in neighbours if note_of(f) == module.parts[GLOBAL_SCALE].note)
    return next(noted, factor)


def reciprocal(value: Any) -> np.float32:
    with np.errstate(divide="ignore", over="ignore"):
        return np.float32(1) / np.float32(value)


def note_of(factor: Any) -> str:
    """A global scale's entry in the file's metadata."""
    return f"the reciprocal of {float(factor).hex()}"
