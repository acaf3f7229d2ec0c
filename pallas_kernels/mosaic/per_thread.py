"""Arrays with one value for each thread, and the things that Pallas cannot do with them.

An array of shape ``(128,)`` from `lane_ids` or `spread` holds one value for each thread of a
warpgroup, and ordinary jnp arithmetic works on it. In ``jnp.where`` on integers, put the array
first and the scalar second: the other way round, Mosaic takes the result to be unsigned.

Every function here that goes below Pallas, except `run_ptx`, has an interpreter fallback in jnp.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.helpers import PER_THREAD

THREADS = ptx.WARPGROUP
_PAST_L2_BYTES = 2**27  # An output this large cannot stay in L2, so it is marked for eviction.
_LAYOUT = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)


def launch(
    body: Callable[..., None], out_type: jax.ShapeDtypeStruct, grid: dict[str, int], name: str
) -> Callable[..., jax.Array]:
    """A kernel with one warpgroup to a block and no shared memory."""
    return plgpu.kernel(
        body,
        out_type=out_type,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=PER_THREAD,
        kernel_name=name,
    )


def lane_ids(dtype: Any = jnp.uint32) -> jax.Array:
    """0 to 127."""
    return plgpu.broadcasted_iota(dtype, (THREADS,), 0, layout=_LAYOUT)


def grid_ids(per_block: int = THREADS) -> jax.Array:
    """Numbers the threads along the grid's axis "block", leaving `per_block` numbers to each."""
    return lax.axis_index("block").astype(jnp.uint32) * np.uint32(per_block) + lane_ids()


def cluster_rank(axis: str) -> jax.Array:
    """`lax.axis_index` of a cluster's only axis, without the division that ptxas makes of that."""
    if target.interpreting():
        return lax.axis_index(axis)
    return run_ptx("mov.u32 $0, %cluster_ctarank;", results=1)[0]


def spread(value: Any, dtype: Any = None) -> jax.Array:
    """Gives every thread a scalar. An array with one value for each thread is left as it is."""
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
    results = [ptx.private_type(1, dtype)] * count

    @plgpu.inline_mgpu(arg_types=(ptx.INPUT, _LAYOUT, _LAYOUT), return_type=results)
    def read(_: Any, matrix: ir.Value, row: Any, column: Any) -> list[Any]:
        elements = llvm.load(
            ir.VectorType.get((count,), ir.MemRefType(matrix.type).element_type),
            _address(matrix, row, column),
            alignment=count * dtype.itemsize,
            invariant=True,
        )
        return [ptx.to_private([vector.extract(elements, [], [i])], dtype) for i in range(count)]

    return read(matrix_ref, row, column)


def load_consecutive(ref: Any) -> jax.Array:
    """Each thread reads its own element of a ref of 128, as float32."""
    return plgpu.load(ref, layout=_LAYOUT, optimized=False).astype(jnp.float32)


def gather(ref: Any, indices: jax.Array) -> jax.Array:
    """``ref[indices]`` as float32, for a one-dimensional ref and indices in bounds."""
    if target.interpreting():
        return ref[...][indices].astype(jnp.float32)
    # Pallas takes this for a scalar, and so allows it as an index, but it differs in each thread.
    [own] = run_ptx("mov.b32 $0, $1;", [indices], results=1)
    return spread(ref[own].astype(jnp.float32))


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
        with mgpu.when(*ptx.from_private(when)):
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

    @plgpu.inline_mgpu(arg_types=[_LAYOUT] * 16, return_type=[ptx.private_type(1, "f4")] * 4)
    def multiply(_: Any, *arrays: Any) -> list[Any]:
        inputs = (arrays[i : i + 2] for i in (4, 8, 6, 10, 12, 14))
        operands = (llvm.bitcast(ptx.i32(), _vector(pair, dtype)) for pair in inputs)
        results = ptx.mma(name, ptx.from_private(*arrays[:4]), *operands)
        return [ptx.to_private([result], "f4") for result in results]

    return multiply(*sums, *a, *b)


def warp_min(values: jax.Array) -> jax.Array:
    """The least of a warp's int32 values.

    The result looks like a scalar, but differs from warp to warp. It may steer loops and branches,
    but none that holds a barrier. In the interpreter all 128 threads form one warp, so callers must
    be right for any warp size.
    """
    if target.interpreting():
        return values.min()
    return run_ptx("redux.sync.min.s32 $0, $1, -1;", [values], results=1)[0]


def warp_any(mask: jax.Array) -> jax.Array:
    """Whether `mask` holds in any thread of the warp. The cautions of `warp_min` apply."""
    if target.interpreting():
        return mask.any()
    vote = ".reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.s32 $0, 1, 0, p;"
    return run_ptx(vote, [mask.astype(jnp.int32)], results=1)[0] != 0


def run_ptx(
    text: str, values: Sequence[jax.Array] = (), *, results: int = 0, scratch: Any = None
) -> list[jax.Array]:
    """Calls `ptx.effect` from the Pallas level, and returns its int32 results as scalars.

    The operands ``$0, $1, ...`` are the results, then each thread's element of the int32 `values`,
    then the shared-memory address of `scratch`.
    """
    refs = [] if scratch is None else [scratch]
    kinds = *[_LAYOUT] * len(values), *[ptx.REF] * len(refs)
    scalar = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), ptx.SCALAR(()))

    @plgpu.inline_mgpu(arg_types=kinds, return_type=[scalar] * results or None)
    def run(_: Any, *operands: Any) -> Any:
        words = ptx.from_private(*operands[: len(values)])
        words += map(ptx.shared_address, operands[len(values) :])
        outputs = ptx.effect("{\n" + text + "\n}", *words, outs=["i32"] * results, convergent=True)
        return [mgpu.FragmentedArray.splat(word, (), is_signed=True) for word in outputs] or None

    return run(*values, *refs)


def _vector(arrays: Sequence[Any], dtype: np.dtype) -> ir.Value:
    """One thread's values from several arrays as one vector, rounded to `dtype`."""
    values = ptx.from_private(*arrays)
    joined = vector.from_elements(ir.VectorType.get((len(values),), values[0].type), values)
    wanted = ir.VectorType.get((len(values),), mgpu.utils.dtype_to_ir_type(dtype))
    return joined if joined.type == wanted else arith.truncf(wanted, joined)


def _address(matrix: ir.Value, row: Any, column: Any) -> ir.Value:
    """An element's address, computed in 64 bits: a matrix may have more than 2**31 elements."""
    kind, i64 = ir.MemRefType(matrix.type), ir.IntegerType.get_signless(64)
    row, column = (arith.extui(i64, index) for index in ptx.from_private(row, column))
    offset = arith.addi(arith.muli(row, mgpu.c(kind.shape[1], i64)), column)
    start = llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), ptx.pointer(matrix))
    return mgpu.utils.getelementptr(start, [offset], kind.element_type)
