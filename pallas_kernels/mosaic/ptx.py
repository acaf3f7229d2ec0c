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
# For a kernel that is one inline block, with its own barriers.
BY_HAND = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
)


def i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def constant(value: int) -> ir.Value:
    return mgpu.c(int(np.uint32(value).astype(np.int32)), i32())


def pure(text: str, *args: ir.Value, out: str = "i32") -> ir.Value:
    """A PTX snippet with no side effects, from 32-bit registers ``$1...`` to ``$0``."""
    return _snippet(text, args, [out], has_effects=False)[0]


def effect(text: str, *args: ir.Value, outs: Sequence[str] = ()) -> list[ir.Value]:
    """A PTX snippet that keeps its place among memory accesses. Results come first: ``$0...``."""
    return _snippet(text, args, outs, has_effects=True)


def mma(name: str, sums: Sequence[ir.Value], *operands: ir.Value) -> list[ir.Value]:
    """A warp's m16n8k16 product of ``"f16"`` or ``"bf16"``: four words of A, then two of B."""
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return effect(text, *operands, *sums, outs=["f32"] * 4)


def _snippet(
    text: str, args: Sequence[ir.Value], outs: Sequence[str], has_effects: bool
) -> list[ir.Value]:
    constraints = ["=f" if out == "f32" else "=r" for out in outs]
    constraints += [*map(_constraint, args), *["~{memory}"] * has_effects]
    several = f"!llvm.struct<({', '.join(outs)})>" if outs else "!llvm.void"
    result_type = ir.Type.parse(outs[0] if len(outs) == 1 else several)
    result = llvm.inline_asm(
        result_type, list(args), text, ",".join(constraints), has_side_effects=has_effects
    )
    if len(outs) == 1:
        return [result]
    return [llvm.extractvalue(ir.Type.parse(out), result, [i]) for i, out in enumerate(outs)]


def _constraint(value: ir.Value) -> str:
    return {"i1": "b", "i32": "r", "f32": "f"}.get(str(value.type), "l")


def integer(value: Any) -> Any:
    """An int32 value, or a Pallas scalar, as an unsigned scalar with arithmetic operators."""
    value = raw(value) if isinstance(value, mgpu.FragmentedArray) else value
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def real(value: ir.Value) -> Any:
    """A float32 value as a scalar with arithmetic operators."""
    return mgpu.FragmentedArray.splat(value, ())


def raw(scalar: Any) -> ir.Value:
    """The inverse of `integer` and of `real`."""
    return scalar.registers.item()


def thread() -> Any:
    """This thread's index in its block."""
    return integer(mgpu.thread_idx())


def pointer(ref: ir.Value) -> ir.Value:
    return mgpu.utils.memref_ptr(ref)


def advance(start: ir.Value, index: Any, size: int = 1) -> ir.Value:
    """A pointer, moved on by `index` items of `size` bytes. The product may pass 32 bits."""
    i64, byte = ir.IntegerType.get_signless(64), ir.IntegerType.get_signless(8)
    index = constant(index) if isinstance(index, int) else raw(index)
    offset = arith.muli(arith.extui(i64, index), mgpu.c(size, i64))
    return mgpu.utils.getelementptr(start, [offset], byte)


def load_global(start: ir.Value, size: int, reused: bool = True) -> list[ir.Value]:
    """Reads `size` bytes as words, aligned as for `load`. Each load keeps its place in the code.

    ptxas would move a read-only load (``ld.global.nc``) down to its first use. Bytes that are
    not `reused` stay out of L1, unless they take several loads, which then share its sectors.
    """
    step = int(np.gcd(size, 16))
    kind = {16: "v4.b32", 8: "v2.b32", 4: "b32"}.get(step, f"u{8 * step}")
    hint = ".L1::no_allocate" if size == step and not reused else ""
    outs = ["i32"] * max(step // 4, 1)
    registers = ", ".join(f"${i}" for i in range(len(outs)))
    return [
        word
        for offset in range(0, size, step)
        for word in effect(
            f"ld.global{hint}.{kind} {{{registers}}}, [${len(outs)} + {offset}];", start, outs=outs
        )
    ]


def fields(words: Sequence[ir.Value], count: int, bits: int) -> list[ir.Value]:
    """The `count` adjacent integers in the result of `load_global`, one to a word."""
    if count == 1 or bits == 32:
        return list(words)
    places = (divmod(i * bits, 32) for i in range(count))
    shifted = (arith.shrui(words[index], constant(shift)) for index, shift in places)
    return [arith.andi(word, constant(2**bits - 1)) for word in shifted]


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
