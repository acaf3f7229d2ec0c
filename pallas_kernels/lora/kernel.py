"""``b @ a @ x`` for one row, in one launch on Hopper. All of it is below the Pallas level.

The work is tiny, so the time is that of a launch and of one wait for memory: every load starts
before any is awaited. No multiprocessor could read all of `a` in that time, so the blocks of a
cluster share K and exchange their sums. Each cluster computes ``a @ x`` for itself, with only
the rows of `a` that its part of the outputs needs.

    warp      its part of K times those rows of `a`, on tensor cores, into the block's stage
    block     adds up its warps' sums, and sends them to every block's mailbox
    cluster   each block adds up its mailbox; then four lanes multiply a row of `b` by that

A norm's sum of squares travels as one more sum, after those of the ranks. There is no interpreter
fallback: the interpreter takes the jnp path.
"""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.mosaic import inbox, overlap, ptx
from pallas_kernels.mosaic.floats import PairMath, add_up
from pallas_kernels.mosaic.global_memory import Operand
from pallas_kernels.sizes import cdiv

# A cluster's blocks, a block's warps, and the clusters that share the outputs. Tuned on an H200.
_MEMBERS, _WARPS, _CLUSTERS = 8, 8, 14
_PIECE = 8  # Adjacent values, which make one load.
_QUAD = 4  # The lanes that share a row of an `mma`.
_BAND = 16  # The rows of `a` in one `mma`.
_MOST_OF_B = 48  # Values that a thread holds.
Words = list[ir.Value]


@functools.partial(jax.jit, static_argnames=("epsilon", "parts"))
def lora_bias(
    x: jax.Array,
    a: jax.Array,
    b: jax.Array,
    norm: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
    parts: tuple[int, ...],
) -> jax.Array:
    """As `api.lora_bias`. K and each part's rank are multiples of 8."""
    rank, k, n = len(a) // len(parts), len(x), len(b)
    quads, width = 32 * _WARPS // _QUAD, rank // _QUAD
    turns = min(cdiv(n, _CLUSTERS * _MEMBERS * quads), _MOST_OF_B // width)
    span = _MEMBERS * quads * turns  # A cluster's outputs.
    arrays, tree = jax.tree.flatten((x, a, b, norm, bias))
    dtypes, is_early = [array.dtype for array in arrays], overlap.is_early()

    def body(cluster: Any, smem: ir.Value, y: ir.Value, *inputs: ir.Value) -> None:
        x, a, b, norm, bias = jax.tree.unflatten(tree, map(Operand, inputs, dtypes))
        part, start, end = _locate(cluster, parts, span)
        sums = _Sums(rank + (norm is not None), smem)
        pieces = _Pieces(sums, x, a.row(part, rank * k), norm, rank, k)
        first = start + sums.member * (turns * quads) + sums.thread // _QUAD
        outputs, quarter = [first + turn * quads for turn in range(turns)], sums.lane % _QUAD
        rows = [output.min(end - 1) for output in outputs]
        b_words = [b.load((row * len(parts) + part) * _QUAD + quarter, width) for row in rows]
        if is_early:  # The product that takes this bias loads its first weights meanwhile.
            ptx.start_next_kernel()
            ptx.wait_for_last_kernel()
        pieces.load_x_and_norm()
        bias_words = [bias.load(row, 1) for row in rows] if bias else []
        sums.start()
        pieces.multiply()
        sums.exchange()
        inner = [sums.total(quarter * width + i) for i in range(width)]
        totals = [add_up(list(map(operator.mul, b.values(w, width), inner))) for w in b_words]
        totals = ptx.warp_sums(totals, _QUAD)
        if norm is not None:
            factor = ptx.rsqrt(sums.total(rank) * (1 / k) + epsilon)
            totals = [total * factor for total in totals]
        if bias is not None:
            totals = [t + bias.values(w, 1)[0] for t, w in zip(totals, bias_words, strict=True)]
        for output, total in zip(outputs, totals, strict=True):
            operands = (quarter == 0) & (output < end), ptx.advance(y, output, 4), total
            ptx.effect("@$0 st.global.f32 [$1], $2;", *operands)

    y = jax.ShapeDtypeStruct((n,), jnp.float32)
    smem = plgpu.SMEM((_Sums.words(rank + 1),), jnp.float32)
    clusters = sum(cdiv(size, span) for size in parts)
    threads = 32 * _WARPS
    run = ptx.launch(body, y, smem, clusters, threads, "lora_bias", _MEMBERS, waits=not is_early)
    return run(*arrays)


def _locate(cluster: Any, parts: tuple[int, ...], span: int) -> list[Any]:
    """The part that a cluster works on, the cluster's first output, and the part's end."""
    found, before = list[ir.Value](), 0
    for part, end in enumerate(itertools.accumulate(parts)):
        own = [ptx.raw(v) for v in (part, (cluster - before) * span + (end - parts[part]), end)]
        is_reached = ptx.raw(cluster >= before)
        found = [arith.select(is_reached, *pair) for pair in zip(own, found or own, strict=True)]
        before += cdiv(parts[part], span)
    return list(map(ptx.integer, found))


class _Sums:
    """Adds up `count` sums over a cluster's warps, in a fixed order.

    shared memory: | mbarrier | totals | mailbox: sums of each block | stage: sums of each warp |
    """

    def __init__(self, count: int, smem: ir.Value) -> None:
        self.count, self.thread = count, ptx.thread()
        self.member = ptx.integer(ptx.pure("mov.u32 $0, %cluster_ctarank;"))
        self.warp, self.lane = ptx.integer(mgpu.warp_idx()), self.thread % 32
        self._barrier = ptx.shared_address(smem)
        self._totals = self._barrier + inbox.HEADER_BYTES
        self._mailbox = self._totals + 4 * count
        self._stage = self._mailbox + 4 * count * _MEMBERS

    @staticmethod
    def words(count: int) -> int:
        return inbox.HEADER_BYTES // 4 + count * (1 + _MEMBERS + _WARPS)

    def start(self) -> None:
        inbox.open_to_cluster(self._barrier, 4 * self.count * _MEMBERS)

    def put(self, index: Any, value: Any, is_wanted: Any) -> None:
        """One of this warp's sums."""
        _store_if(is_wanted, self._stage + (self.warp * self.count + index) * 4, value)

    def exchange(self) -> None:
        """No block ends before all that was sent to it has arrived."""
        is_adder, column = self.thread < self.count, self.thread.min(self.count - 1) * 4
        inbox.wait_until_all_are_open()
        ptx.effect("bar.sync 0;")
        with ptx.when(self.warp < cdiv(self.count, 32)):
            total = self._add_rows(self._stage + column, _WARPS)
            place = self._mailbox + self.member * (4 * self.count) + column
            with ptx.when(is_adder):
                for member in range(_MEMBERS):
                    inbox.send(self._barrier, member, place, [total])
            inbox.wait_until_full(self._barrier)
            total = self._add_rows(self._mailbox + column, _MEMBERS)
            _store_if(is_adder, self._totals + column, total)
        ptx.effect("bar.sync 0;")

    def total(self, index: Any) -> Any:
        return ptx.load_shared(self._totals + index * 4)

    def _add_rows(self, start: Any, rows: int) -> Any:
        return add_up([ptx.load_shared(start + 4 * self.count * row) for row in range(rows)])


def _store_if(is_wanted: Any, address: Any, value: Any) -> None:
    ptx.effect("@$0 st.shared.f32 [$1], $2;", is_wanted, address, value)


class _Pieces:
    """A lane's pieces of x and of `a`. The constructor starts the loads of `a`.

    A sum over K may take its terms in any order, so a piece serves two `mma`s as it lies.
    """

    def __init__(
        self, sums: _Sums, x: Operand, a: Operand, norm: Operand | None, rank: int, k: int
    ) -> None:
        self.sums, self.x, self.norm, self.math = sums, x, norm, PairMath(x.dtype)
        count = k // _PIECE
        own = (sums.member * _WARPS + sums.warp) * _QUAD + sums.lane % _QUAD
        pieces = [own + first for first in range(0, count, _MEMBERS * _WARPS * _QUAD)]
        self.is_inside = [piece < count for piece in pieces]
        self.pieces = pieces = [piece.min(count - 1) for piece in pieces]
        self.rows = [sums.lane // _QUAD + first for first in range(0, rank, _BAND // 2)]
        self.a_words = [[a.row(row, k).load(at, _PIECE) for at in pieces] for row in self.rows]

    def load_x_and_norm(self) -> None:
        """Only after the kernel before has ended: XLA may just have added the norm's offset."""
        self.x_words = [self.x.load(at, _PIECE) for at in self.pieces]
        self.norm_words = [self.norm.load(at, _PIECE) for at in self.pieces] if self.norm else []

    def multiply(self) -> None:
        sums, scale = self.sums, None
        x_words = [
            [arith.select(ptx.raw(is_inside), word, ptx.raw(0)) for word in words]
            for is_inside, words in zip(self.is_inside, self.x_words, strict=True)
        ]
        if self.norm is not None:
            squares = self._products(x_words, x_words, x_words)[0]
            sums.put(sums.count - 1, squares, sums.lane == 0)
            # The norm's divisor is not known yet. One for this warp keeps float16 in its range.
            mean = squares * (1 / (len(x_words) * _QUAD * _PIECE)) + 1e-30
            inverse = ptx.rsqrt(mean)
            x_words, scale = self._scaled(x_words, self.norm, inverse), mean * inverse
        for first in range(0, len(self.rows), 2):
            band = self.a_words[first : first + 2]
            totals = self._products(band[0], band[-1], x_words)
            for row, total in zip(self.rows[first:], totals, strict=False):
                sums.put(row, total if scale is None else total * scale, sums.lane % _QUAD == 0)

    def _scaled(self, x_words: list[Words], norm: Operand, factor: Any) -> list[Words]:
        def piece(x: Words, weights: Words) -> Words:
            pairs = zip(self.x.values(x, _PIECE), norm.values(weights, _PIECE), strict=True)
            values = [value * factor * weight for value, weight in pairs]
            return list(map(self.math.pair, values[::2], values[1::2]))

        return list(map(piece, x_words, self.norm_words))

    def _products(self, upper: list[Words], lower: list[Words], x_words: list[Words]) -> list[Any]:
        """The sums over the warp's pieces for this lane's two rows. Every column holds x."""
        totals = [mgpu.c(0, ir.F32Type.get())] * 4
        for u, v, x in zip(upper, lower, x_words, strict=True):
            for i in 0, 2:
                totals = ptx.mma(
                    self.math.name, totals, u[i], v[i], u[i + 1], v[i + 1], *x[i : i + 2]
                )
        return [ptx.floating(totals[0]), ptx.floating(totals[2])]
