"""Inline PTX, and the small tools that go with it.

All of it but `launch` and `run` runs inside `plgpu.inline_mgpu`, where a value is one thread's MLIR
value. A "scalar" is such a value wrapped by `integer` or `floating`, which gives it arithmetic
operators.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf, vector

from pallas_kernels.mosaic import overlap
from pallas_kernels.mosaic.helpers import PER_THREAD

WARPGROUP = 128
SCALAR, REF = plgpu.Layout.WG_SPLAT, plgpu.RefType()
# From jax 0.12 on, inline code that takes a kernel's input must declare that it only reads it.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(REF, "write") else {}
INPUT = plgpu.RefType(**_READ_ONLY)


def launch(
    body: Callable[..., None],
    out_type: Any,
    smem: Any,
    blocks: int,
    threads: int,
    name: str,
    cluster: int = 1,
    waits: bool = True,
) -> Callable[..., Any]:
    """A kernel that is all inline code: ``body(block index, smem, *outputs, *inputs)``.

    The outputs and the inputs come as pointers. With a `cluster`, `blocks` counts clusters.
    Unless the kernel `waits` first, `body` must call `wait_for_last_kernel`.
    """
    outputs = len(jax.tree.leaves(out_type))

    def inline(_: Any, block: Any, *refs: ir.Value) -> None:
        pointers = list(map(pointer, refs[:-1]))
        body(integer(block), refs[-1], *pointers[-outputs:], *pointers[:-outputs])

    def kernel(*refs: Any) -> None:
        if waits:
            overlap.wait()
        kinds = SCALAR, *[INPUT] * (len(refs) - outputs - 1), *[REF] * (outputs + 1)
        plgpu.inline_mgpu(arg_types=kinds)(inline)(lax.axis_index("block"), *refs)
        if not waits:  # Pallas asks for a dependent launch only if it sees the wait.
            overlap.wait()

    return plgpu.kernel(
        kernel,
        out_type=out_type,
        scratch_types=[smem],
        grid=(blocks,),
        grid_names=("block",),
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=("rank",) if cluster > 1 else (),
        num_threads=threads // WARPGROUP,
        thread_name="warpgroup",
        compiler_params=PER_THREAD,
        kernel_name=name,
    )


def wait_for_last_kernel() -> None:
    """`overlap.wait` for inline code, where `overlap.is_early`."""
    effect("griddepcontrol.wait;")


def start_next_kernel() -> None:
    """`overlap.start_next`, likewise."""
    effect("griddepcontrol.launch_dependents;")


def run(text: str) -> None:
    """A PTX snippet with no operands, from the Pallas level."""
    plgpu.inline_mgpu()(lambda _: effect(text) or None)()


def pure(text: str, *args: Any, out: str = "i32") -> ir.Value:
    """A PTX snippet with no side effects, from 32-bit registers ``$1...`` to ``$0``."""
    return _snippet(text, args, [out], has_side_effects=False)[0]


def effect(text: str, *args: Any, outs: Sequence[str] = (), **options: bool) -> list[ir.Value]:
    """A PTX snippet that keeps its place among memory accesses. Results come first: ``$0...``."""
    return _snippet(text, args, outs, has_side_effects=True, **options)


def update(text: str, floats: Sequence[ir.Value], *args: Any) -> list[ir.Value]:
    """As `effect`, for a snippet that changes some float32 registers in place. They come first."""
    outs = ["f32"] * len(floats)
    return _snippet(text, [*args, *floats], outs, tied=len(floats), has_side_effects=True)


def mma(name: str, sums: Sequence[ir.Value], *operands: ir.Value) -> list[ir.Value]:
    """A warp's m16n8k16 product of ``"f16"`` or ``"bf16"``: four words of A, then two of B."""
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return effect(text, *operands, *sums, outs=["f32"] * 4)


def _snippet(
    text: str, args: Sequence[Any], outs: Sequence[str], tied: int = 0, **options: Any
) -> list[ir.Value]:
    """The last `tied` arguments share their registers with the results."""
    values, letters = list(map(raw, args)), {"i1": "b", "i32": "r", "f32": "f"}
    constraints = [f"={letters[out]}" for out in outs]
    constraints += [letters.get(str(value.type), "l") for value in values[: len(values) - tied]]
    constraints += map(str, range(tied))
    constraints += ["~{memory}"] * options["has_side_effects"]
    several = f"!llvm.struct<({', '.join(outs)})>" if outs else "!llvm.void"
    result_type = ir.Type.parse(outs[0] if len(outs) == 1 else several)
    # If threads meet here, LLVM must not copy the snippet into both sides of a branch: they would
    # wait for each other in different places.
    if ".sync" in text or "barrier.cluster" in text:
        options["convergent"] = True
    result = llvm.inline_asm(result_type, values, text, ",".join(constraints), **options)
    if len(outs) == 1:
        return [result]
    return [llvm.extractvalue(ir.Type.parse(out), result, [i]) for i, out in enumerate(outs)]


def i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def raw(value: Any) -> ir.Value:
    """The MLIR value of a scalar or of a 32-bit Python integer. An MLIR value is left as it is."""
    if isinstance(value, int):
        return mgpu.c(int(np.uint32(value).astype(np.int32)), i32())
    return value.registers.item() if isinstance(value, mgpu.FragmentedArray) else value


def integer(value: Any) -> Any:
    """Whatever `raw` takes, as an unsigned scalar."""
    return mgpu.FragmentedArray.splat(raw(value), (), is_signed=False)


def floating(value: ir.Value) -> Any:
    """A float32 value as a scalar."""
    return mgpu.FragmentedArray.splat(value, ())


def when(condition: Any) -> Any:
    """A context whose code runs only in the threads where a scalar is true."""
    return mgpu.when(raw(condition))


def loop(
    count: Any, body: Callable[[Any, list[ir.Value]], list[ir.Value]], carry: list[ir.Value]
) -> list[ir.Value]:
    """As `lax.fori_loop`, on a flat list of one thread's values."""
    for_op: Any = scf.ForOp  # Its stubs describe another constructor.
    op = for_op(raw(0), raw(count), raw(1), carry)
    with ir.InsertionPoint(op.body):
        scf.yield_(body(integer(op.induction_variable), list(op.inner_iter_args)))
    return list(op.results)


def thread() -> Any:
    """This thread's index in its block."""
    return integer(mgpu.thread_idx())


def rsqrt(x: Any) -> Any:
    """``1 / sqrt(x)`` of a float32 scalar, to within two last places."""
    return floating(pure("rsqrt.approx.f32 $0, $1;", x, out="f32"))


def exchange(value: Any, distance: int) -> Any:
    """The float32 scalar of the lane whose number differs from this one's in the bit `distance`."""
    return floating(
        effect(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", value, outs=["f32"])[0]
    )


def warp_sums(values: list[Any], lanes: int = 32) -> list[Any]:
    """The sum of each float32 scalar over each group of adjacent `lanes`, a power of two."""
    for distance in (d for d in (16, 8, 4, 2, 1) if d < lanes):
        values = [value + exchange(value, distance) for value in values]
    return values


def warp_reduce(name: str, own: Sequence[Any]) -> Any:
    """The ``"min"``, ``"max"`` or ``"add"`` of all lanes' unsigned scalars."""
    value = functools.reduce(lambda a, b: a + b if name == "add" else getattr(a, name)(b), own)
    return integer(effect(f"redux.sync.{name}.u32 $0, $1, -1;", value, outs=["i32"])[0])


def pointer(ref: ir.Value) -> ir.Value:
    return mgpu.utils.memref_ptr(ref)


def shared_address(ref: ir.Value) -> Any:
    """Where a reference starts in shared memory, in bytes."""
    return integer(llvm.ptrtoint(i32(), pointer(ref)))


def advance(start: ir.Value, index: Any, size: int = 1) -> ir.Value:
    """A pointer, moved on by `index` items of `size` bytes. The product may pass 32 bits."""
    i64, byte = ir.IntegerType.get_signless(64), ir.IntegerType.get_signless(8)
    offset = arith.muli(arith.extui(i64, raw(index)), mgpu.c(size, i64))
    return mgpu.utils.getelementptr(start, [offset], byte)


def load(ref: ir.Value, byte_offset: Any, count: int, bits: int) -> list[ir.Value]:
    """Reads `count` adjacent integers, widened to int32, in as few loads as their size allows.

    The offset must be a multiple of the largest power of two, up to 16, that divides their size.
    """
    chunk = int(np.gcd(count * bits // 8, 16))
    per_load, element = chunk * 8 // bits, ir.IntegerType.get_signless(bits)
    values, byte = [], ir.IntegerType.get_signless(8)
    for i in range(count // per_load):
        at = mgpu.utils.getelementptr(pointer(ref), [raw(byte_offset + i * chunk)], byte)
        loaded = llvm.load(ir.VectorType.get((per_load,), element), at, alignment=chunk)
        values += [vector.extract(loaded, [], [j]) for j in range(per_load)]
    return values if bits == 32 else [arith.extui(i32(), value) for value in values]


def load_global(start: ir.Value, size: int, reused: bool = True) -> list[ir.Value]:
    """Reads `size` bytes as words, aligned as for `load`. Each load keeps its place in the code.

    ptxas would move a read-only load (``ld.global.nc``) down to its first use. Bytes that are
    not `reused` stay out of L1, unless they take several loads, which then share its sectors.
    """
    chunk = int(np.gcd(size, 16))
    kind = {16: "v4.b32", 8: "v2.b32", 4: "b32"}.get(chunk, f"u{8 * chunk}")
    hint = ".L1::no_allocate" if size == chunk and not reused else ""
    outs = ["i32"] * max(chunk // 4, 1)
    registers = ", ".join(f"${i}" for i in range(len(outs)))
    head = f"ld.global{hint}.{kind} {{{registers}}}, [${len(outs)}"
    loads = (effect(f"{head} + {offset}];", start, outs=outs) for offset in range(0, size, chunk))
    return [word for words in loads for word in words]


def store_global(to: ir.Value, *words: Any) -> None:
    """Writes one word or four."""
    text = "st.global.v4.b32 [$0], {$1, $2, $3, $4};" if words[1:] else "st.global.b32 [$0], $1;"
    effect(text, to, *words)


def fields(words: Sequence[ir.Value], count: int, bits: int) -> list[ir.Value]:
    """The `count` adjacent integers in the result of `load_global`, one to a word."""
    if count == 1 or bits == 32:
        return list(words)
    places = (divmod(i * bits, 32) for i in range(count))
    shifted = (arith.shrui(words[index], raw(shift)) for index, shift in places)
    return [arith.andi(word, raw(2**bits - 1)) for word in shifted]


def load_matrices(address: Any, offset: int, count: int) -> list[ir.Value]:
    """`ldmatrix`: each eight lanes give the rows of one of `count` matrices in shared memory."""
    registers = ", ".join(f"${i}" for i in range(count))
    text = f"ldmatrix.sync.aligned.m8n8.x{count}.shared.b16 {{{registers}}}, [${count} + {offset}];"
    return effect(text, address, outs=["i32"] * count)


def load_shared(address: Any) -> Any:
    """The float32 scalar at an address in shared memory."""
    return floating(effect("ld.shared.f32 $0, [$1];", address, outs=["f32"])[0])


def store_shared(address: Any, value: Any) -> None:
    effect("st.shared.f32 [$0], $1;", address, value)


def private_type(count: int, dtype: DTypeLike) -> Any:
    """The Pallas type of an array in which each thread of a warpgroup has `count` values."""
    layout = plgpu.Layout.WG_STRIDED((WARPGROUP * count,), vec_size=1)
    return plgpu.ShapeDtypeStruct((WARPGROUP * count,), np.dtype(dtype), layout)


def to_private(values: Sequence[ir.Value], dtype: DTypeLike) -> Any:
    """This thread's values as an array of `private_type`, which can leave the inline code."""
    registers = np.empty(len(values), object)
    for i, value in enumerate(values):
        registers[i] = vector.broadcast(ir.VectorType.get((1,), value.type), value)
    layout, signed = private_type(len(values), dtype).layout.to_mgpu(), mgpu.utils.is_signed(dtype)
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)


def from_private(*arrays: Any) -> list[ir.Value]:
    """This thread's values in some arrays of `private_type`."""
    return [vector.extract(value, [], [0]) for array in arrays for value in array.registers.flat]
