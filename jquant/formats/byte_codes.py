"""Codes that are stored a row at a time in bytes, as FP8, FP4 and int8 are in every format.

    FP8    codes  float8_e4m3fn  [N, K]      scales: one for each `Block`
    NVFP4  codes  uint8          [N, K / 2]  scales: float8_e4m3fn [N, K / 16], and a global one
    MXFP4  codes  uint8          [N, K / 2]  scales: E8M0 bytes [N, K / 32]

A byte's low nibble holds the earlier input, so a row is already a little-endian bit stream.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jquant.array import QuantizedArray
from jquant.formats.module import SCALES, WEIGHT, Geometry, Module
from jquant.packed.checks import FLOAT_ENCODINGS, EncodingName
from jquant.packed.codes import E4M3
from jquant.packed.packing import count_groups
from pallas_kernels import E8M0

EXPONENTS = (E8M0, "uint8")


class Block(NamedTuple):
    """The outputs and inputs that share a scale; None for all. The last blocks may be short."""

    rows: int | None
    columns: int | None

    def grid(self, n: int, k: int) -> tuple[int, int]:
        """The blocks in a weight ``[n, k]``."""
        return count_groups(n, self.rows), count_groups(k, self.columns)

    def shapes(self, n: int, k: int) -> list[tuple[int, ...]]:
        """The shapes that the tools give to the scales, the usual one first."""
        rows, columns = self.grid(n, k)
        if self.columns is None:
            return [(1,), (), (1, 1)] if self.rows is None else [(rows, 1), (rows,)]
        return [(rows, columns), (rows, 1, columns, 1)]  # The second is ModelOpt's.

    def by_row(self, stored: np.ndarray, n: int, k: int) -> np.ndarray:
        """A value for each block as ``[n, groups]``."""
        grid = stored.reshape(self.grid(n, k))
        return grid if self.rows == 1 else grid[np.arange(n) // (self.rows or n)]

    def __str__(self) -> str:
        if self.columns is None:
            rows = {None: "the tensor", 1: "each row"}.get(self.rows, f"{self.rows} rows")
            return f"one scale for {rows}"
        return f"blocks of {self.rows} x {self.columns}"


PER_TENSOR, PER_ROW = Block(None, None), Block(1, None)


def check_per_block(
    module: Module, part: str, dtypes: Sequence[str], block: Block, n: int, k: int
) -> None:
    """Checks that a part has one value for each block of a weight ``[n, k]``."""
    shapes, tensor = block.shapes(n, k), module.parts.get(part)
    shape = tensor.shape if tensor and tensor.shape in shapes else shapes[0]
    codes = module.name_of(WEIGHT)
    module.require(part, dtypes, *shape, why=f"{codes!r} is [{n}, {k}], with {block}")


def read_scales(module: Module, part: str) -> np.ndarray:
    """Finite scales in a dtype of `SCALES`. E8M0 bytes become float32."""
    scales = module.read(part)
    if scales.dtype.name in EXPONENTS:
        scales = scales.view(E8M0).astype(np.float32)
    if not np.isfinite(scales).all():
        raise module.error(part, "holds NaN or infinity")
    return scales


def as_words(rows: np.ndarray) -> np.ndarray:
    """Rows of bytes as rows of words. They are copied only if they do not fill the last word."""
    rows = rows.view(np.uint8)
    if missing := -rows.shape[1] % 4:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    return rows.view(np.uint32)


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """Rows of 4-bit codes as rows of bytes."""
    return codes[:, ::2] | codes[:, 1::2] << 4


def describe_fp8(
    module: Module, scale: str, block: Block, dtypes: Sequence[str] = SCALES
) -> Geometry:
    """`scale` is the part with the scales, which may have these `dtypes`."""
    n, k = module.require(WEIGHT, (E4M3,), None, None)
    check_per_block(module, scale, dtypes, block, n, k)
    return Geometry(n, k, 8, block.columns, encoding="fp8", group_rows=block.rows)


def decode_fp8(module: Module, scale: str, block: Block) -> QuantizedArray:
    n, k = module.parts[WEIGHT].shape
    words, scales = as_words(module.read(WEIGHT)), block.by_row(read_scales(module, scale), n, k)
    with module.blaming(WEIGHT):
        return QuantizedArray.from_words(
            words, scales, in_features=k, encoding="fp8", group_size=block.columns
        )


def describe_fp4(module: Module, codes: str, scale: str, encoding: str) -> Geometry:
    """`codes` and `scale` are parts. NVFP4's global scale is left to `check_global_scale`."""
    n, half = module.require(codes, ("uint8",), None, None)
    size, dtypes = (
        FLOAT_ENCODINGS[encoding].group_size,
        (E4M3,) if encoding == "nvfp4" else EXPONENTS,
    )
    why = f"{module.name_of(codes)!r} is [{n}, {half}], with {encoding} codes"
    module.require(scale, dtypes, n, count_groups(2 * half, size), why=why)
    return Geometry(n, 2 * half, 4, size, encoding=encoding)


def check_global_scale(module: Module, part: str) -> None:
    is_scalar = part in module.parts and module.parts[part].shape == ()
    module.require(part, SCALES, *() if is_scalar else (1,))


def read_global_scale(module: Module, part: str) -> np.float32:
    return np.float32(read_scales(module, part).item())


def decode_fp4(
    module: Module, codes: str, scale: str, encoding: EncodingName, global_scale: Any = None
) -> QuantizedArray:
    """`global_scale` multiplies."""
    stored, scales = module.read(codes), module.read(scale)
    stored = stored.reshape(len(stored), -1)  # gpt-oss gives each group an axis.
    with module.blaming(scale):
        return QuantizedArray.from_words(
            as_words(stored),
            scales,
            in_features=2 * stored.shape[1],
            encoding=encoding,
            global_scale=global_scale,
        )
