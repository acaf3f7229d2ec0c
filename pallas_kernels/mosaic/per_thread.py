"""What a kernel needs to address memory thread by thread, which Pallas does not offer.

Below the Pallas level; each function has a jnp twin for the interpreter. An array of shape
``(128,)`` in the layout of `lane_ids` holds one value for each thread of a warpgroup, and ordinary
jnp arithmetic works on it. Use `launch` to run a kernel written this way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import target
from pallas_kernels.mosaic import ptx

THREADS = ptx.WARPGROUP
_PAST_L2_BYTES = 2**27  # An output this large cannot stay in L2, and is marked to leave it first.
_LAYOUT = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)


def launch(
    body: Callable[..., None], out_type: jax.ShapeDtypeStruct, grid: dict[str, int], name: str
) -> Callable[..., jax.Array]:
    """A kernel with one warpgroup to a block and no shared memory."""
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
    )
    return plgpu.kernel(
        body,
        out_type=out_type,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=params,
        kernel_name=name,
    )


def lane_ids() -> jax.Array:
    """0 to 127, in uint32."""
    return plgpu.broadcasted_iota(jnp.uint32, (THREADS,), 0, layout=_LAYOUT)


def spread(value: Any, dtype: Any) -> jax.Array:
    """A scalar, or what is one value a thread already, as one value a thread."""
    return plgpu.layout_cast(jnp.broadcast_to(jnp.asarray(value, dtype), (THREADS,)), _LAYOUT)


def load(matrix_ref: Any, row: Any, column: Any, count: int = 1) -> list[jax.Array]:
    """Each thread reads `count` elements from ``[row, column]`` on, of an input in global memory.

    They must lie inside the matrix, and start at a multiple of `count` elements.
    """
    row, column = spread(row, jnp.uint32), spread(column, jnp.uint32)
    if target.interpreting():
        matrix = matrix_ref[...]  # An index outside it reads NaN or an extreme integer.
        return [matrix.at[row, column + i].get(mode="fill") for i in range(count)]
    dtype = matrix_ref.dtype

    @plgpu.inline_mgpu(arg_types=(ptx.INPUT, _LAYOUT, _LAYOUT), return_type=[_type(dtype)] * count)
    def read(_: Any, matrix: ir.Value, row: Any, column: Any) -> list[Any]:
        elements = llvm.load(
            ir.VectorType.get((count,), ir.MemRefType(matrix.type).element_type),
            _address(matrix, row, column),
            alignment=count * dtype.itemsize,
            invariant=True,
        )
        return [_wrap(vector.extract(elements, [], [i]), dtype) for i in range(count)]

    return read(matrix_ref, row, column)


def store(
    matrix_ref: Any, row: jax.Array, column: jax.Array, values: Sequence[jax.Array], when: jax.Array
) -> None:
    """Threads where `when` holds write adjacent float32 `values`, rounded to the matrix's dtype."""
    if target.interpreting():
        rounded = jnp.stack(values, axis=1).astype(matrix_ref.dtype)

        @pl.loop(0, THREADS)
        def _(i: jax.Array) -> None:
            @pl.when(when[i])
            def _() -> None:
                at = row[i].astype(jnp.int32), pl.ds(column[i].astype(jnp.int32), len(values))
                matrix_ref[at] = rounded[i]

        return

    @plgpu.inline_mgpu(arg_types=(ptx.REF, *[_LAYOUT] * (3 + len(values))))
    def write(_: Any, matrix: ir.Value, row: Any, column: Any, when: Any, *values: Any) -> None:
        elements, to = _vector(values, matrix_ref.dtype), _address(matrix, row, column)
        size = len(values) * matrix_ref.dtype.itemsize
        with mgpu.when(_unwrap(when)):
            if size == 16 and matrix_ref.size * matrix_ref.dtype.itemsize > _PAST_L2_BYTES:
                packed = llvm.bitcast(ir.VectorType.get((4,), ptx.i32()), elements)
                words = (vector.extract(packed, [], [i]) for i in range(4))
                ptx.effect("st.global.cs.v4.b32 [$4], {$0, $1, $2, $3};", *words, to)
            else:
                llvm.store(elements, to, alignment=size)

    write(matrix_ref, row, column, when, *values)


def mma(
    sums: Sequence[jax.Array], a: Sequence[jax.Array], b: Sequence[jax.Array]
) -> list[jax.Array]:
    """Each warp adds ``A[16, 16] @ B[8, 16].T`` to float32 ``sums[16, 8]``, on tensor cores.

    Thread ``4 quad + lane`` of a warp holds four of the sixteen inputs, the same four in A and B.

    Args:
        sums: Columns ``2 lane`` and ``2 lane + 1`` of row ``quad``, then of row ``quad + 8``.
        a: The thread's inputs for row ``quad``, then for row ``quad + 8``, in float32. They are
            rounded to the dtype of `b`.
        b: The thread's inputs for row ``quad``, in float16 or bfloat16.
    """
    dtype = b[0].dtype
    if target.interpreting():
        left = jnp.stack(a).astype(dtype).reshape(2, 4, 4, 8, 4)  # [half, input, warp, quad, lane]
        right = jnp.stack(b).reshape(4, 4, 8, 4)
        product = jnp.einsum("hiwql,iwrl->hwqr", left, right, preferred_element_type=jnp.float32)
        product = jnp.moveaxis(product.reshape(2, THREADS, 2), 2, 1).reshape(4, THREADS)
        return [total + term for total, term in zip(sums, product, strict=True)]
    name = "f16" if dtype == jnp.float16 else "bf16"

    @plgpu.inline_mgpu(arg_types=[_LAYOUT] * 16, return_type=[_type(np.dtype("f4"))] * 4)
    def multiply(_: Any, *arrays: Any) -> list[Any]:
        inputs = (arrays[i : i + 2] for i in (4, 8, 6, 10, 12, 14))
        operands = (llvm.bitcast(ptx.i32(), _vector(pair, dtype)) for pair in inputs)
        results = ptx.mma(name, list(map(_unwrap, arrays[:4])), *operands)
        return [_wrap(result, np.dtype("f4")) for result in results]

    return multiply(*sums, *a, *b)


def _type(dtype: np.dtype) -> Any:
    return plgpu.ShapeDtypeStruct((THREADS,), dtype, _LAYOUT)


def _unwrap(array: Any) -> ir.Value:
    return vector.extract(array.registers.item(), [], [0])


def _wrap(value: ir.Value, dtype: np.dtype) -> Any:
    registers = np.empty(1, object)
    registers[0] = vector.broadcast(ir.VectorType.get((1,), value.type), value)
    signed = mgpu.utils.is_signed(dtype)
    return mgpu.FragmentedArray(_registers=registers, _layout=_LAYOUT.to_mgpu(), _is_signed=signed)


def _vector(arrays: Sequence[Any], dtype: np.dtype) -> ir.Value:
    """One thread's values from several arrays as one vector, rounded to `dtype`."""
    values = [_unwrap(array) for array in arrays]
    joined = vector.from_elements(ir.VectorType.get((len(values),), values[0].type), values)
    wanted = ir.VectorType.get((len(values),), mgpu.utils.dtype_to_ir_type(dtype))
    return joined if joined.type == wanted else arith.truncf(wanted, joined)


def _address(matrix: ir.Value, row: Any, column: Any) -> ir.Value:
    """In 64 bits: a matrix may have more than 2**31 elements."""
    kind, i64 = ir.MemRefType(matrix.type), ir.IntegerType.get_signless(64)
    row, column = (arith.extui(i64, _unwrap(index)) for index in (row, column))
    offset = arith.addi(arith.muli(row, mgpu.c(kind.shape[1], i64)), column)
    start = llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), ptx.pointer(matrix))
    return mgpu.utils.getelementptr(start, [offset], kind.element_type)
