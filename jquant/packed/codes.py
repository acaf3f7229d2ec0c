"""A weight as codes and scales: checking and packing them, and reading them back."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.packed import checks, joining, meshes, packing, stacks
from jquant.packed.weight import PackedWeight
from pallas_kernels import (
    E8M0,
    SHARED_SCALE_ROWS,
    AnyArray,
    Layout,
    as_array,
    check_dtype,
    check_floats,
    check_integers,
    check_shape,
    is_traced,
)

E4M3 = "float8_e4m3fn"
_E4M3_NAN = 0x7F  # With either sign.


class Codes(NamedTuple):
    """``weight[o, i] = (codes[o, i] - zeros[o, g]) * scales[o, g]``, where ``g = g_idx[i]``.

    For a stack, each has its leading axes too. So do the fields of `FloatCodes`.
    """

    codes: jax.Array  # uint8 [out, in]
    scales: jax.Array  # [out, groups]
    zeros: jax.Array  # int32 [out, groups]
    g_idx: jax.Array | None  # int32 [in]; None when g = i // group_size


class FloatCodes(NamedTuple):
    """``weight[o, i] = value(codes[o, i]) * scales[o, i // group_size] * global_scale[o]``."""

    codes: jax.Array  # uint8 [out, in]: bit patterns, or NF4's indices
    scales: jax.Array  # [out, groups]: E4M3 for NVFP4, and E8M0 for MXFP4
    global_scale: jax.Array | None  # NVFP4's alone: float32 [], or [out] if the rows' may differ


def pack_integers(
    source: AnyArray, k: int, scales: Any, zeros: Any, bits: int, group_size: Any, g_idx: Any
) -> PackedWeight:
    """`source` holds checked codes ``[out, k]``, or rows of words. See `Codes` for the rest."""
    scales = checks.check_scales(_per_group("scales", scales, len(source), k, group_size))
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if zeros is None else zeros
    zeros = _per_group("zeros", zeros, len(source), k, group_size)
    check_integers("zeros", zeros, 2**bits)
    if is_traced(g_idx):
        raise TypeError("g_idx decides the packed shape, so it cannot be traced: pass NumPy.")
    if g_idx is not None:
        g_idx = np.asarray(g_idx)
        check_shape("g_idx", g_idx, (k,), "one group for each input")
        check_integers("g_idx", g_idx, scales.shape[1] - 1)
    parts = source, scales, zeros.astype(np.uint16)
    return _pack(parts, k, group_size, g_idx, bits=bits, scale_dtype=scales.dtype.name)


def pack_floats(
    source: AnyArray, k: int, scales: Any, global_scale: Any, encoding: str, group_size: Any
) -> PackedWeight:
    """As `pack_integers`, for `FloatCodes`."""
    n, fields = len(source), {"encoding": encoding, "bits": checks.FLOAT_ENCODINGS[encoding].bits}
    scales = _per_group("scales", scales, n, k, group_size)
    if encoding == "nvfp4":
        factors = _check_global_scale(global_scale, n)
        micro = _scale_bytes(scales, E4M3, _E4M3_NAN - 1)
        parts = source, jnp.broadcast_to(factors[..., None], (n, 1)), micro
        rows = 1 if factors.ndim else SHARED_SCALE_ROWS
        return _pack(parts, k, group_size, scale_dtype="float32", scale_rows=rows, **fields)
    if encoding == "mxfp4":
        exponents = jnp.asarray(_scale_bytes(scales, E8M0, 254))
        scales = Layout(4, group_size, E8M0, encoding).as_scales(exponents.astype(jnp.uint32))
        return _pack((source, scales, None), k, group_size, scale_dtype=E8M0, **fields)
    if encoding == "fp8" and not is_traced(source):
        patterns = source if source.dtype == np.uint8 else _words_as_bytes(source)[:, :k]
        if patterns.max() == 0xFF or patterns.view(np.int8).max() == _E4M3_NAN:
            raise ValueError("codes holds E4M3's NaN (0x7F or 0xFF), which a weight cannot have.")
    scales = checks.check_scales(scales)
    return _pack((source, scales, None), k, group_size, scale_dtype=scales.dtype.name, **fields)


def unpack(w: PackedWeight) -> Codes | FloatCodes:
    """Undoes the packing of a weight in one piece."""
    codes, scales, extras, g_idx = _from_tiles(w)
    layout, group_size = w.packing.layout, w.packing.group_size
    if layout.encoding == "nvfp4":
        factors = scales[..., 0]
        is_one = not is_traced(factors) and (factors == factors[..., :1]).all()
        micro = extras.astype(jnp.uint8).view(E4M3)
        return FloatCodes(codes, micro, factors[..., 0] if is_one else factors)
    if layout.encoding == "mxfp4":
        return FloatCodes(codes, layout.as_patterns(scales).view(E8M0), None)
    if layout.encoding != "int":
        return FloatCodes(codes, scales, None)
    if g_idx is not None and group_size is not None and not is_traced(g_idx):
        is_consecutive = (np.asarray(g_idx) == np.arange(g_idx.shape[-1]) // group_size).all()
        g_idx = None if is_consecutive else g_idx
    return Codes(codes, scales, extras, g_idx)


@jax.jit
def _from_tiles(w: PackedWeight) -> tuple[jax.Array, jax.Array, Any, jax.Array | None]:
    of_matrix = functools.partial(packing.from_tiles, packing=w.packing)
    return stacks.map_matrices(of_matrix, w.ndim - 2, w.tiles, w.order)


def pack_stack(
    pack: Callable[..., PackedWeight],
    source: AnyArray,
    scales: Any,
    zeros: Any,
    g_idx: Any,
    global_scale: Any,
) -> PackedWeight:
    """Packs a stack a matrix at a time. `pack` takes the same arguments, for one of them.

    The matrices may share one `g_idx`, and a scalar `global_scale`.
    """
    if source.ndim == 2:
        return pack(source, scales, zeros, g_idx, global_scale)
    leading = source.shape[:-2]

    def for_each(name: str, value: Any, shared_ndim: int | None = None) -> Any:
        if value is None or (value := as_array(value)).ndim == shared_ndim:
            return [value] * len(source)
        if value.shape[: len(leading)] != leading:
            raise ValueError(
                f"{name} must begin with the stack's axes {list(leading)}; got {list(value.shape)}."
            )
        return value

    parts = source, for_each("scales", scales), for_each("zeros", zeros)
    each = zip(
        *parts, for_each("g_idx", g_idx, 1), for_each("global_scale", global_scale, 0), strict=True
    )
    matrices = (pack_stack(pack, *one) for one in each)
    # Without act-order all get the same packing, so none need wait for the others.
    return stacks.fill(len(source), matrices) if g_idx is None else joining.stack(list(matrices))


def _pack(
    parts: tuple[Any, Any, Any], k: int, group_size: Any, g_idx: Any = None, **layout: Any
) -> PackedWeight:
    plan, order = packing.plan((len(parts[0]), k), group_size, g_idx, **layout)
    tiles = packing.to_tiles(jax.tree.map(meshes.replicated, parts), order, plan, k)
    return PackedWeight(tiles, None if order is None else jnp.asarray(order), plan)


def _per_group(name: str, value: Any, n: int, k: int, group_size: int | None) -> AnyArray:
    array = as_array(value)
    array = checks.refuse_gradient(array) if name == "scales" else array
    meaning = f"[out, groups] for {k} inputs and group_size={group_size}"
    check_shape(name, array, (n, packing.count_groups(k, group_size)), meaning)
    return array


def _scale_bytes(scales: AnyArray, dtype: str, largest: int) -> AnyArray:
    """The bit patterns of one-byte scales. Those above `largest` are negative or NaN."""
    check_dtype("scales", scales, (dtype, "uint8"))
    patterns = scales.view(np.uint8)
    if not is_traced(patterns) and patterns.max() > largest:
        raise ValueError(f"scales holds a negative number or NaN: byte {int(patterns.max()):#x}.")
    return patterns


def _check_global_scale(global_scale: Any, n: int) -> jax.Array:
    factors = checks.refuse_gradient(as_array(1.0 if global_scale is None else global_scale))
    check_floats("global_scale", factors)
    if factors.ndim:
        check_shape("global_scale", factors, (n,), "one for each output, if not a scalar")
    return jnp.asarray(factors, jnp.float32)


def _words_as_bytes(words: AnyArray) -> np.ndarray:
    return np.ascontiguousarray(words).view(np.uint8)
