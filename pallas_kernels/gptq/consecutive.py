"""The portable kernel's fast loop, for consecutive groups. All of it is below the Pallas level.

Only `g_idx` says whether the groups are consecutive, and waiting for it would delay the weights. So
a warp loads the scales and zero points that it expects, and checks `g_idx` as it goes.

A word's codes are decoded where they lie. Each register then holds two inputs that are half a word
apart, so the activations are paired in the same way:

    4-bit word    | k7 | k6 | k5 | k4 |  | k3 | k2 | k1 | k0 |     registers (k0, k4), (k1, k5), ...
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import math, scf

from pallas_kernels.gptq.plan import expected_group_size, scale_block
from pallas_kernels.layout.tiles import LANES, TILE_K, Layout
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.decoders import IntegerDecoder

OUTPUTS = 4  # Of a thread: adjacent words of `qweight`.


def suits(k: int, scales: Any, bits: int) -> bool:
    """A quad's four words must hold whole codes, all of one group."""
    block = scale_block(expected_group_size(k, scales))
    return bits != 3 and k % TILE_K == 0 and block >= max(32, LANES * 32 // bits)


def sums(
    refs: Sequence[Any], bits: int, rows: Sequence[jax.Array], *where: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """Whether a thread saw an unexpected group, and the sums, which hold if none in its warp did.

    Args:
        refs: The activations, then the weight as in `reference.Weight`.
        bits: The width of a code.
        rows: The thread's row of the activations, in each chunk of 8.
        where: Its first output, and its warp's first tile along K and number of tiles.
    """
    word = ptx.private_type(1, "u4")
    results = [word] + [ptx.private_type(1, "f4")] * (2 * OUTPUTS * len(rows))
    kinds = *[ptx.INPUT] * len(refs), *[word.layout] * (len(where) + len(rows))

    @plgpu.inline_mgpu(arg_types=kinds, return_type=results)
    def run(_: Any, *operands: Any) -> list[Any]:
        column, first, count, *own_rows = map(ptx.integer, ptx.from_private(*operands[len(refs) :]))
        a, qweight, qzeros, scales, g_idx = (
            _Matrix(ptx.pointer(value), ref.shape, ref.dtype)
            for value, ref in zip(operands, refs, strict=False)
        )
        warp = _Warp(a, qweight, qzeros, scales, g_idx, bits, column, own_rows)
        unexpected, *totals = warp.run(first, count)
        return [ptx.to_private([unexpected], "u4"), *(ptx.to_private([t], "f4") for t in totals)]

    unexpected, *totals = run(*refs, *where, *rows)
    return unexpected != 0, totals


@dataclasses.dataclass
class _Matrix:
    start: ir.Value
    shape: tuple[int, ...]
    dtype: np.dtype

    def at(self, row: Any, column: Any) -> ir.Value:
        size = self.dtype.itemsize
        return ptx.advance(ptx.advance(self.start, column, size), row, size * self.shape[1])


@dataclasses.dataclass
class _Warp:
    """One thread's part. Of a tile's rows of words, each lane of a quad takes every fourth."""

    a: _Matrix
    qweight: _Matrix
    qzeros: _Matrix
    scales: _Matrix
    g_idx: _Matrix
    bits: int
    column: Any
    rows: list[Any]

    def __post_init__(self) -> None:
        self.lane, self.per_word = ptx.thread() % 32, 32 // self.bits
        self.group_size = expected_group_size(self.a.shape[1], self.scales)
        self.layout = Layout(self.bits, scale_block(self.group_size), self.scales.dtype.name)

    def run(self, first: Any, count: Any) -> list[ir.Value]:
        """A word that is not 0 if the thread saw an unexpected group, and then the sums.

        Each tile's loads start before the tile before it is multiplied.
        """
        size, zero = 1 + 2 * OUTPUTS * len(self.rows), mgpu.c(0, ir.F32Type.get())
        first, more = first.min(self.a.shape[1] // TILE_K - 1), count.max(1) - 1

        def iterate(i: Any, carry: list[ir.Value]) -> list[ir.Value]:
            x, following = self._load_x(first + i), self._load(first + i + 1)
            return self._add(first + i, carry[:size], carry[size:], x) + following

        words = self._load(first)
        start = [self._check(first, words, ptx.raw(0)), *[zero] * (size - 1)]
        carry = _while_expected(more, iterate, start + words)

        def add_last(_: Any, totals: list[ir.Value]) -> list[ir.Value]:
            return self._add(first + more, totals, carry[size:], self._load_x(first + more))

        has_last = (count > 0) & _is_expected(carry[0])
        return ptx.loop(has_last.select(ptx.integer(1), ptx.integer(0)), add_last, carry[:size])

    def _check(self, tile: Any, words: list[ir.Value], so_far: ir.Value) -> ir.Value:
        """Each lane has four of the tile's groups, at the end of its `words`."""
        unexpected, expected = ptx.integer(so_far), self._group(tile, self.lane * 4)
        for group in words[-4:]:
            unexpected |= ptx.integer(group) ^ expected
        return ptx.raw(unexpected)

    def _load(self, tile: Any) -> list[ir.Value]:
        words, groups = [], ptx.load_global(self.g_idx.at(0, tile * TILE_K + self.lane * 4), 16)
        for i in range(self.bits):
            row = (tile * self.bits + i) * LANES + self.lane % LANES
            words += ptx.load_global(self.qweight.at(row, self.column), 4 * OUTPUTS, reused=False)
        for start in range(0, TILE_K, self.layout.scale_block):
            group = self._group(tile, start)
            size = OUTPUTS * self.scales.dtype.itemsize
            words += ptx.load_global(self.scales.at(group, self.column), size)
            words += ptx.load_global(self.qzeros.at(group, self.column // self.per_word), 4)
        return words + groups

    def _group(self, tile: Any, start: Any) -> Any:
        return (tile * TILE_K + start) // self.group_size

    def _load_x(self, tile: Any) -> list[list[ir.Value]]:
        """For each chunk of rows, the activations that go with the thread's words."""
        first = tile * TILE_K + self.lane % LANES * self.per_word
        starts, size = range(0, TILE_K, LANES * self.per_word), 2 * self.per_word
        return [
            [x for at in starts for x in ptx.load_global(self.a.at(row, first + at), size)]
            for row in self.rows
        ]

    def _add(
        self, tile: Any, totals: list[ir.Value], words: list[ir.Value], x: list[list[ir.Value]]
    ) -> list[ir.Value]:
        columns, sums = self._decoders(words[:-4]), totals[1:]
        zero, registers = mgpu.c(0, ir.F32Type.get()), self.layout.scale_block // 8
        for block in range(self.layout.scales_per_row):
            parts = [[zero] * 4] * (len(sums) // 4)
            for j in range(block * registers, (block + 1) * registers, 2):
                for i, (chunk, pair) in enumerate(np.ndindex(len(x), OUTPUTS // 2)):
                    two = columns[2 * pair : 2 * pair + 2]
                    left = [column.unscaled(j + far) for far in range(2) for column in two]
                    right = (self._pair(x[chunk], j + far) for far in range(2))
                    parts[i] = ptx.mma(two[0].math.name, parts[i], *left, *right)
            for i, part in enumerate(value for four in parts for value in four):
                sums[i] = math.fma(part, columns[i // 2 % OUTPUTS].scale(block), sums[i])
        return [self._check(tile, words, totals[0]), *sums]

    def _pair(self, x: list[ir.Value], j: int) -> ir.Value:
        """The activations for register `j`."""
        word, low = divmod(j, self.per_word // 2)
        low += word * self.per_word
        high, selector = low + self.per_word // 2, 0x7632 if low % 2 else 0x5410
        return ptx.pure("prmt.b32 $0, $1, $2, $3;", x[low // 2], x[high // 2], selector)

    def _decoders(self, words: list[ir.Value]) -> list[IntegerDecoder]:
        codes, rest = words[: OUTPUTS * self.bits], words[OUTPUTS * self.bits :]
        scales, zeros, size = [], [], self.scales.dtype.itemsize
        for start in range(0, len(rest), size + 1):
            scales += ptx.fields(rest[start : start + size], OUTPUTS, 8 * size)
            own = ptx.integer(rest[start + size]) >> self.column % self.per_word * self.bits
            zeros += [
                ptx.raw(ptx.integer(z) + 1) for z in ptx.fields([ptx.raw(own)], OUTPUTS, self.bits)
            ]
        parts = codes, scales, zeros
        return [
            IntegerDecoder(
                [w for part in parts for w in part[i::OUTPUTS]], self.layout, self.a.dtype
            )
            for i in range(OUTPUTS)
        ]


def _is_expected(unexpected: Any) -> Any:
    return ptx.warp_reduce("max", [ptx.integer(unexpected)]) == 0


def _while_expected(count: Any, body: Any, carry: list[ir.Value]) -> list[ir.Value]:
    """As `ptx.loop`, but a warp stops once ``carry[0]`` is not 0 in one of its threads."""
    types = [ptx.i32(), *(value.type for value in carry)]
    op = scf.WhileOp(types, [ptx.raw(0), *carry])
    before, after = op.before.blocks.append(*types), op.after.blocks.append(*types)
    with ir.InsertionPoint(before):
        i, unexpected = map(ptx.integer, before.arguments[:2])
        goes_on = (i < count) & _is_expected(unexpected)
        scf.condition(ptx.raw(goes_on), list(before.arguments))
    with ir.InsertionPoint(after):
        i = ptx.integer(after.arguments[0])
        scf.yield_([ptx.raw(i + 1), *body(i, list(after.arguments[1:]))])
    return list(op.results[1:])
