"""Single wgmmas, with their sums as lists of one thread's registers. Below Pallas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import math, vector

from pallas_kernels.layout.tiles import TILE_N
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.operands import float_pair, fragments

DEPTH = 16  # The 16-bit inputs in one wgmma.
# The upper word of a wgmma's descriptor of shared memory: each 8 rows start 1024 bytes after the
# last, and bytes are swizzled in rows of 128. The lower word has the address, in units of 16 bytes.
_DESCRIPTOR = 1024 // 16 | 1 << 30


def address(x: ir.Value) -> Any:
    """Where a slab starts, in units of 16 bytes."""
    return ptx.shared_address(x) % 2**18 // 16


def start(
    name: str, count: int, sums: Sequence[ir.Value], *operands: Any, adds: bool, fence: bool
) -> list[ir.Value]:
    """Starts a product of 32 bytes along K, of ``"e4m3"``, ``"f16"`` or ``"bf16"``.

    The operands are four words of weights and the `address` of x. The result has `count` registers:
    those of `sums`, if there are any.
    """
    *names, x_at = (f"${i}" for i in range(count + 5))
    depth, is_transposed = (32, "") if name == "e4m3" else (16, ", 0")
    text = f"""{{ .reg .b64 x; .reg .pred adds;
        mov.b64 x, {{{x_at}, {_DESCRIPTOR}}}; setp.ne.b32 adds, {int(adds)}, 0;
        {"wgmma.fence.sync.aligned;" * fence}
        wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}.f32.{name}.{name}
            {{{", ".join(names[:-4])}}}, {{{", ".join(names[-4:])}}}, x, adds, 1, 1{is_transposed};
        }}"""
    if sums:
        return ptx.update(text, sums, *operands)
    return ptx.effect(text, *operands, outs=["f32"] * count)


def commit() -> None:
    """Makes one group of the wgmmas started since the last."""
    ptx.effect("wgmma.commit_group.sync.aligned;")


def wait(pending: int, sums: Sequence[ir.Value] = ()) -> list[ir.Value]:
    """Waits for all but the last `pending` groups, after which `sums` may be read."""
    return ptx.update(f"wgmma.wait_group.sync.aligned {pending};", sums)


def promote(
    totals: list[ir.Value], chunk: range, sums: list[ir.Value], scales: Any, pending: int
) -> list[ir.Value]:
    """Adds `sums`, times the `scales` of a thread's two outputs, to a `chunk` of the `totals`.

    It first waits for all but `pending` later groups. Returns the registers that are then free.
    """
    sums = wait(pending, sums)
    terms = zip(chunk, sums, strict=True)
    updated = [math.fma(term, scales[i // 2 % 2], totals[i]) for i, term in terms]
    # The empty snippet keeps these additions ahead of the wgmmas that overwrite their terms.
    totals[chunk.start : chunk.stop] = ptx.update("", updated)
    return sums


def sums_type(rows: int) -> Any:
    return plgpu.ShapeDtypeStruct((TILE_N, rows), np.dtype(np.float32), plgpu.Layout.WGMMA)


def to_registers(sums: Any) -> list[ir.Value]:
    return [vector.extract(two, [], [i]) for two in sums.registers.flat for i in (0, 1)]


def from_registers(sums: Sequence[ir.Value]) -> Any:
    return fragments(sums_type(2 * len(sums)), lambda j, hi: float_pair(sums[4 * j + 2 * hi :][:2]))
