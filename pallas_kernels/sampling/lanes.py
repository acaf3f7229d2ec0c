"""One value per thread, and the three things that Pallas cannot do with such arrays.

An array of 128 in `LAYOUT` has one element in each thread of a warpgroup. `warp_min`, `warp_any`
and `gather` go below Pallas; each has a jnp twin for the interpreter.

The "scalar" that a warp operation returns differs from warp to warp. It may steer loops and
branches, but none that holds a barrier. In the twins all 128 lanes form one warp, so callers must
be right for any warp size.

In ``jnp.where`` on integers, put the array first and the scalar second: the other way round, Mosaic
takes the result to be unsigned.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from pallas_kernels import target
from pallas_kernels.sampling.noise import LANES

LAYOUT = plgpu.Layout.WG_STRIDED((LANES,), vec_size=1)


def index() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=LAYOUT)


def full(value: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full((LANES,), value), LAYOUT)


def load(ref: Any) -> jax.Array:
    """128 consecutive values as float32."""
    return plgpu.load(ref, layout=LAYOUT, optimized=False).astype(jnp.float32)


def warp_min(values: jax.Array) -> jax.Array:
    if target.interpreting():
        return values.min()
    return ptx("redux.sync.min.s32 $0, $1, -1;", [values], results=1)[0]


def warp_any(mask: jax.Array) -> jax.Array:
    if target.interpreting():
        return mask.any()
    vote = ".reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.s32 $0, 1, 0, p;"
    return ptx(vote, [mask.astype(jnp.int32)], results=1)[0] != 0


def gather(ref: Any, indices: jax.Array) -> jax.Array:
    """``ref[indices]`` as float32, for a one-dimensional ref and indices in bounds."""
    if target.interpreting():
        return ref[...][indices].astype(jnp.float32)
    [own] = ptx("mov.b32 $0, $1;", [indices], results=1)  # A "scalar" that differs in each thread.
    return full(ref[own].astype(jnp.float32))


def ptx(
    text: str, values: Sequence[jax.Array] = (), *, results: int = 0, scratch: Any = None
) -> list[jax.Array]:
    """Runs PTX in every thread, and returns its int32 results as scalars.

    The operands ``$0, $1, ...`` are the results, then each thread's element of the int32 `values`,
    then the shared-memory address of `scratch`.
    """
    refs = [] if scratch is None else [scratch]
    scalar = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(
        arg_types=(*[LAYOUT] * len(values), *[plgpu.RefType()] * len(refs)),
        return_type=[scalar] * results or None,
    )
    def run(_: Any, *operands: Any) -> Any:
        word = ir.IntegerType.get_signless(32)
        words = [_word(array) for array in operands[: len(values)]]
        for memory in operands[len(values) :]:
            words.append(mgpu_utils.llvm.ptrtoint(word, mgpu_utils.memref_ptr(memory)))
        outputs = mgpu_utils.inline_ptx(
            "{\n" + text + "\n}",
            *words,
            result_types=[word] * results,
            has_side_effects=True,
            convergent=True,
        )
        if results:
            return [mgpu.FragmentedArray.splat(output, (), is_signed=True) for output in outputs]
        return None

    return run(*values, *refs)


def _word(array: Any) -> Any:
    """This thread's element."""
    return mgpu_utils.bitcast(array.registers.item(), ir.IntegerType.get_signless(32))
