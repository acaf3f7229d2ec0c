"""From a packed tile in shared memory to tensor-core operands in registers.

A warpgroup holds a 64-row operand so that thread ``32 warp + 4 quad + lane`` has, in register
``(j, hi)``, columns ``8 j + 2 lane`` and the next of row ``16 warp + 8 hi + quad``.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.layout.encodings import ENCODINGS
from pallas_kernels.layout.tiles import LANES, TILE_N, Layout, unpack
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.decoders import DECODERS, Decoder


class Tile:
    """Each thread's share of a tile, for activations of `dtype`: its words from two rows."""

    def __init__(self, tile_ref: Any, layout: Layout, dtype: np.dtype) -> None:
        self.layout, self.dtype = layout, dtype
        per_row = layout.bits + sum(section.loads[0] for section in layout.sections)
        self.type = ptx.private_type(2 * per_row, "u4")

        @plgpu.inline_mgpu(arg_types=(ptx.REF,), return_type=self.type)
        def load(_: Any, tile: ir.Value) -> Any:
            return ptx.to_private(load_words(tile, layout), "u4")

        self.words = load(tile_ref)

    def operand(self, start: int, width: int, scaled: bool, layout: Any) -> jax.Array:
        """`width` columns from `start` on: `Decoder.weights` or `Decoder.unscaled`."""

        def register(row: Decoder, j: int) -> ir.Value:
            pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(self.dtype))
            j += start // 8
            return llvm.bitcast(pair, row.weights(j) if scaled else row.unscaled(j))

        return self._build(width, self.dtype, layout, register)

    def scales(self, block: int, width: int) -> jax.Array:
        """The float32 scales of a scale block, broadcast to an accumulator ``[64, width]``."""

        def register(row: Decoder, _: int) -> ir.Value:
            scale = row.scale(block)
            return vector.broadcast(ir.VectorType.get((2,), scale.type), scale)

        return self._build(width, np.dtype(np.float32), plgpu.Layout.WGMMA, register)

    def _build(
        self, width: int, dtype: np.dtype, layout: Any, register: Callable[[Decoder, int], ir.Value]
    ) -> jax.Array:
        result = plgpu.ShapeDtypeStruct((TILE_N, width), dtype, layout)

        @plgpu.inline_mgpu(arg_types=(self.type.layout,), return_type=result)
        def build(_: Any, array: Any) -> Any:
            rows = decoders(ptx.from_private(array), self.layout, self.dtype)
            return fragments(result, lambda j, hi: register(rows[hi], j))

        return build(self.words)


class InterpretedTile:
    """`Tile` in jnp, for the interpreter."""

    def __init__(self, tile_ref: Any, layout: Layout, dtype: np.dtype) -> None:
        codes, scales, extras = unpack(tile_ref[...][None, None], layout)
        decode = ENCODINGS[layout.encoding].decode_blocks
        self._scales = scales.astype(jnp.float32)
        self._weights = decode(codes, scales, extras).astype(dtype)
        self._unscaled = decode(codes, jnp.ones_like(scales), extras).astype(dtype)

    def operand(self, start: int, width: int, scaled: bool, layout: Any) -> jax.Array:
        return (self._weights if scaled else self._unscaled)[:, start : start + width]

    def scales(self, block: int, width: int) -> jax.Array:
        return jnp.broadcast_to(self._scales[:, block, None], (TILE_N, width))


def own_rows() -> list[Any]:
    """This thread's two rows of an operand."""
    thread = ptx.thread() % ptx.WARPGROUP
    first = thread // 32 * 16 + thread % 32 // LANES
    return [first + 8 * hi for hi in range(2)]


def load_words(tile: ir.Value, layout: Layout) -> list[ir.Value]:
    """This thread's words of a tile in shared memory: those of one row, then of the other."""
    return [word for row in own_rows() for word in load_row(tile, row, layout)]


def load_row(tile: ir.Value, row: Any, layout: Layout) -> list[ir.Value]:
    """This thread's words of one row of a tile in shared memory."""
    lane = ptx.thread() % LANES
    words = ptx.load(tile, (row * LANES + lane) * (4 * layout.bits), layout.bits, 32)
    for section in layout.sections:
        offset = row // section.rows * (section.count * section.bits // 8)
        words += ptx.load(tile, offset + 4 * section.start, *section.loads)
    return words


def decoders(words: list[ir.Value], layout: Layout, dtype: np.dtype) -> list[Decoder]:
    """For the two rows in the result of `load_words`."""
    halves = words[: len(words) // 2], words[len(words) // 2 :]
    return [DECODERS[layout.encoding](half, layout, dtype) for half in halves]


def fragments(result: Any, register: Callable[[int, int], ir.Value]) -> Any:
    """An operand or accumulator of type `result`, from ``register(j, hi)``."""
    registers = np.empty((result.shape[1] // 8, 2), object)
    for j, hi in np.ndindex(registers.shape):
        registers[j, hi] = register(j, hi)
    layout = result.layout.to_mgpu()
    registers = registers.reshape(layout.registers_shape(result.shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def float_pair(values: Sequence[Any]) -> ir.Value:
    """Two float32 values, as one register of an accumulator's `fragments`."""
    return vector.from_elements(ir.VectorType.get((2,), ir.F32Type.get()), [*map(ptx.raw, values)])
