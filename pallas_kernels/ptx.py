"""Small tools for code below the Pallas level.

Everything here runs inside `plgpu.inline_mgpu`, where a value is one thread's MLIR value.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

WARPGROUP = 128
SCALAR, REF = plgpu.Layout.WG_SPLAT, plgpu.RefType()
# From jax 0.12 on, a block that takes a kernel's input must declare that it does not write to it.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(REF, "write") else {}
INPUT = plgpu.RefType(**_READ_ONLY)


def i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def constant(value: int) -> ir.Value:
    return mgpu.c(int(np.uint32(value).astype(np.int32)), i32())


def pure(text: str, *args: ir.Value, out: str = "i32") -> ir.Value:
    """A PTX snippet with no side effects, from 32-bit registers ``$1...`` to ``$0``."""
    constraints = ["=f" if out == "f32" else "=r", *map(_constraint, args)]
    return llvm.inline_asm(ir.Type.parse(out), list(args), text, ",".join(constraints))


def effect(text: str, *args: ir.Value, outs: Sequence[str] = ()) -> list[ir.Value]:
    """A PTX snippet that keeps its place among memory accesses. Results come first: ``$0...``."""
    constraints = ["=f" if out == "f32" else "=r" for out in outs]
    constraints += [*map(_constraint, args), "~{memory}"]
    result_type = f"!llvm.struct<({', '.join(outs)})>" if outs else "!llvm.void"
    result = llvm.inline_asm(
        ir.Type.parse(result_type), list(args), text, ",".join(constraints), has_side_effects=True
    )
    return [llvm.extractvalue(ir.Type.parse(out), result, [i]) for i, out in enumerate(outs)]


def _constraint(value: ir.Value) -> str:
    return {"i32": "r", "f32": "f"}.get(str(value.type), "l")


def integer(value: Any) -> Any:
    """An int32 value, or a Pallas scalar, as an unsigned scalar with arithmetic operators."""
    value = raw(value) if isinstance(value, mgpu.FragmentedArray) else value
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def raw(scalar: Any) -> ir.Value:
    """The inverse of `integer`."""
    return scalar.registers.item()


def thread() -> Any:
    """This thread's index in its block."""
    return integer(mgpu.thread_idx())


def pointer(ref: ir.Value) -> ir.Value:
    return mgpu.utils.memref_ptr(ref)


def shared_address(ref: ir.Value) -> Any:
    """Where a reference starts in shared memory, in bytes."""
    return integer(llvm.ptrtoint(i32(), pointer(ref)))


def load(ref: ir.Value, byte_offset: Any, count: int, bits: int) -> list[ir.Value]:
    """Reads `count` adjacent integers, widened to int32, in as few loads as their size allows.

    The offset must be a multiple of the largest power of two, up to 16, that divides their size.
    """
    step = int(np.gcd(count * bits // 8, 16))
    per_load, element = step * 8 // bits, ir.IntegerType.get_signless(bits)
    values = []
    for i in range(count // per_load):
        byte = ir.IntegerType.get_signless(8)
        at = mgpu.utils.getelementptr(pointer(ref), [raw(byte_offset + i * step)], byte)
        loaded = llvm.load(ir.VectorType.get((per_load,), element), at, alignment=step)
        values += [vector.extract(loaded, [], [j]) for j in range(per_load)]
    return values if bits == 32 else [arith.extui(i32(), value) for value in values]


def words_type(count: int) -> Any:
    """The Pallas type that carries `count` private words of each thread between inline blocks."""
    shape = (WARPGROUP * count,)
    return plgpu.ShapeDtypeStruct(shape, np.dtype("u4"), plgpu.Layout.WG_STRIDED(shape, vec_size=1))


def from_words(words: Sequence[ir.Value]) -> Any:
    registers = np.empty(len(words), object)
    for i, word in enumerate(words):
        registers[i] = vector.broadcast(ir.VectorType.get((1,), i32()), word)
    layout = words_type(len(words)).layout.to_mgpu()
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=False)


def to_words(array: Any) -> list[ir.Value]:
    return [vector.extract(register, [], [0]) for register in array.registers.flat]
