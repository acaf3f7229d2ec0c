"""A quantized weight as one value."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jquant import checks, packing
from jquant.packing import Packing
from pallas_kernels.gather.api import packed_gather
from pallas_kernels.gemm.layout import RUNS, TILE_K, TILE_N, VERSION, Layout

LAYOUT_VERSION = VERSION


class Codes(NamedTuple):
    """``weight[o, i] = (codes[o, i] - zeros[o, g]) * scales[o, g]``, where ``g = g_idx[i]``."""

    codes: jax.Array  # uint8 [out, in]
    scales: jax.Array  # [out, groups]
    zeros: jax.Array  # int32 [out, groups]
    g_idx: jax.Array | None  # int32 [in]; None when g = i // group_size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """An integer-quantized matrix with PyTorch's shape ``[out, in]``, packed for the kernels.

    Build one with `jquant.quantize`, `jquant.load` or `from_codes`, and use it as ``x @ w.T`` or
    through `jquant.take`. It is a pytree whose leaves are all integers, so optimizers and dtype
    casts leave it alone, and it never turns into a dense array unless `dequantize` is called.
    """

    # The leaf's name carries the layout version, so that a pytree checkpoint records it and tiles
    # of another version cannot be restored into this one unnoticed.
    _tiles_v1: jax.Array
    _order: jax.Array | None
    _packing: Packing = dataclasses.field(metadata={"static": True})
    _transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    __array_ufunc__ = None  # NumPy then leaves `array @ w.T` to __rmatmul__.

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        scales: ArrayLike,
        zeros: ArrayLike | None = None,
        *,
        bits: int,
        group_size: int | None,
        g_idx: ArrayLike | None = None,
    ) -> Self:
        """Packs the weight that `Codes` describes.

        Args:
            codes: Integers ``[out, in]`` from 0 to ``2**bits - 1``.
            scales: ``[out, groups]``; float16, bfloat16 and float32 are kept exactly.
            zeros: Integers ``[out, groups]`` from 0 to ``2**bits``; by default ``2**(bits - 1)``.
            bits: 2, 3, 4 or 8.
            group_size: Inputs in a group, the last of which may be short; None for a whole row.
            g_idx: The group of each input, for act-order. It must not be traced.
        """
        bits, codes = checks.check_bits(bits), checks.as_array(codes)
        checks.check_matrix("codes", codes)
        checks.check_integers("codes", codes, 2**bits - 1)
        codes = codes.astype(np.uint8, copy=False)
        return cls._pack(codes, False, codes.shape[1], scales, zeros, bits, group_size, g_idx)

    @classmethod
    def from_words(
        cls,
        words: ArrayLike,
        scales: ArrayLike,
        zeros: ArrayLike | None = None,
        *,
        in_features: int,
        bits: int,
        group_size: int | None,
        g_idx: ArrayLike | None = None,
    ) -> Self:
        """As `from_codes`, but each row of codes is a little-endian bit stream of 32-bit words."""
        bits, words = checks.check_bits(bits), checks.as_array(words)
        checks.check_matrix("words", words)
        if words.dtype not in (np.int32, np.uint32):
            raise TypeError(f"words must be int32 or uint32; got {words.dtype}.")
        wanted = len(words), -(-in_features * bits // 32)
        checks.check_shape("words", words, wanted, f"{in_features} codes of {bits} bits a row")
        return cls._pack(words, True, in_features, scales, zeros, bits, group_size, g_idx)

    @classmethod
    def _pack(
        cls,
        source: checks.AnyArray,
        from_words: bool,
        k: int,
        scales: Any,
        zeros: Any,
        bits: int,
        group_size: int | None,
        g_idx: Any,
    ) -> Self:
        n, group_size = len(source), checks.check_group_size(group_size)
        per_group = n, packing.count_groups(k, group_size)
        meaning = f"[out, groups] for {k} inputs and group_size={group_size}"
        scales = checks.check_scales(checks.as_array(scales))
        checks.check_shape("scales", scales, per_group, meaning)
        zeros = np.full(per_group, 2 ** (bits - 1)) if zeros is None else checks.as_array(zeros)
        checks.check_shape("zeros", zeros, per_group, meaning)
        checks.check_integers("zeros", zeros, 2**bits)
        if checks.is_traced(g_idx):
            raise TypeError("g_idx decides the packed shape, so it cannot be traced: pass NumPy.")
        if g_idx is not None:
            g_idx = np.asarray(g_idx)
            checks.check_shape("g_idx", g_idx, (k,), "one group for each input")
            checks.check_integers("g_idx", g_idx, per_group[1] - 1)
        plan, order = packing.plan((n, k), bits, group_size, scales.dtype.name, g_idx)
        tiles = packing.to_tiles(
            source, scales, zeros.astype(np.uint16), order, plan, k, from_words
        )
        return cls(tiles, None if order is None else jnp.asarray(order), plan)

    @property
    def shape(self) -> tuple[int, ...]:
        """``[out, in]``, or ``[in, out]`` for ``w.T``, after the leading axes of a stack."""
        n, k = self._packing.shape(self._tiles_v1)
        return (*self._tiles_v1.shape[:-3], *((k, n) if self._transposed else (n, k)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The scales' dtype, and the default for `dequantize` and `jquant.take`."""
        return jnp.dtype(self._packing.layout.scale_dtype)

    @property
    def bits(self) -> int:
        return self._packing.layout.bits

    @property
    def group_size(self) -> int | None:
        """Inputs that share a scale; None for a whole row."""
        return self._packing.group_size

    @property
    def nbytes(self) -> int:
        """The memory that the packed weight takes."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def T(self) -> Self:
        """The transpose. No data moves."""
        return dataclasses.replace(self, _transposed=not self._transposed)

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The dense weight, computed in float32 (exact for 16-bit scales) and rounded once."""
        dtype = checks.check_float_dtype(self.dtype if dtype is None else dtype)
        if self.ndim > 2:
            return jax.lax.map(lambda layer: layer.dequantize(dtype), self)
        n, k = self._packing.shape(self._tiles_v1)
        shape = n, k if self._order is None else len(self._order)
        dense = packed_gather(None, self._tiles_v1, self._packing.layout, shape, dtype)
        dense = packing.restore_inputs(dense, self._order, k)
        return dense.T if self._transposed else dense

    def to_codes(self) -> Codes:
        """What `from_codes` takes, as ``[out, in]`` and ``[out, groups]`` even for ``w.T``."""
        self._require_matrix("to_codes")
        codes = Codes(*packing.from_tiles(self._tiles_v1, self._order, self._packing))
        if codes.g_idx is None or checks.is_traced(codes.g_idx):
            return codes
        consecutive = np.arange(len(codes.g_idx)) // self.group_size
        return codes._replace(g_idx=None) if np.array_equal(codes.g_idx, consecutive) else codes

    def to_stored(self) -> tuple[dict[str, jax.Array], dict[str, Any]]:
        """The packed arrays, and a description in JSON types, for `from_stored`."""
        self._require_matrix("to_stored")
        arrays = {"tiles": self._tiles_v1} | ({} if self._order is None else {"order": self._order})
        return arrays, {
            "layout_version": LAYOUT_VERSION,
            "shape": list(self._packing.shape(self._tiles_v1)),
            "bits": self.bits,
            "group_size": self.group_size,
            "stride": self._packing.stride,
            "scale_dtype": self._packing.layout.scale_dtype,
            "ordered": self._order is not None,
            "transposed": self._transposed,
        }

    @classmethod
    def from_stored(cls, arrays: Mapping[str, Any], description: Mapping[str, Any]) -> Self:
        """Rebuilds what `to_stored` gave, with no repacking. Raises ValueError if it is unsound."""
        if (version := description.get("layout_version")) != LAYOUT_VERSION:
            raise ValueError(
                f"The weight has layout version {version!r}; this jquant reads version "
                f"{LAYOUT_VERSION}. Upgrade jquant."
            )
        try:
            tiles, order = arrays["tiles"], arrays["order"] if description["ordered"] else None
            plan = _stored_packing(tiles, order, description)
            transposed = bool(description["transposed"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"The packed weight is incomplete or malformed: {error!r}.") from error
        tiles, order = jax.device_put((tiles, order))
        return cls(tiles, order, plan, transposed)

    def _require_matrix(self, operation: str) -> None:
        if self.ndim != 2:
            raise ValueError(
                f"{operation} takes one weight, not a stack {list(self.shape)}: use jax.vmap or "
                "jax.lax.scan, or pick one with jax.tree.map(lambda leaf: leaf[i], w)."
            )

    def __rmatmul__(self, x: ArrayLike) -> jax.Array:
        from jquant.ops import matmul

        return matmul(x, self)

    def __matmul__(self, x: ArrayLike) -> jax.Array:
        columns = jnp.asarray(x)
        return columns @ self.T if columns.ndim < 2 else (columns.mT @ self.T).mT

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A QuantizedArray is not converted implicitly: call w.dequantize().")

    def __repr__(self) -> str:
        groups = "one group per row" if self.group_size is None else f"groups of {self.group_size}"
        facts = [f"{self.bits} bits", groups, f"{self.dtype} scales"]
        facts += ["reordered"] * (self._order is not None) + ["transposed"] * self._transposed
        if getattr(self._tiles_v1, "ndim", 0) >= 3:  # jax.tree.map may have put anything there.
            facts = [str(list(self.shape)), *facts, f"{self.nbytes / 1e6:.3g} MB"]
        return f"QuantizedArray({', '.join(facts)})"


def _stored_packing(tiles: Any, order: Any, description: Mapping[str, Any]) -> Packing:
    n, k = map(int, description["shape"])
    group_size, stride = checks.check_group_size(description["group_size"]), description["stride"]
    groups = packing.count_groups(k, group_size)
    if groups == 1:
        sound = stride is None and order is None
    else:
        sound = stride > 0 and stride % min(RUNS) == 0
        sound &= stride == group_size if order is None else (groups - 1) * stride < len(order)
    if not sound or min(n, k) < 1:
        raise ValueError(f"The packed weight's description contradicts itself: {description}.")
    layout = Layout(description["bits"], packing.run_for(stride), description["scale_dtype"])
    shape = layout.shape(n, k if order is None else len(order))
    checks.check_shape("tiles", tiles, shape, f"a weight [{n}, {k}] in {layout}")
    if tiles.dtype != np.uint32 or (order is not None and order.dtype != np.int32):
        raise ValueError("A packed weight's tiles must be uint32, and its order int32.")
    if order is not None:
        checks.check_shape("order", order, (shape[1] * TILE_K,), "one entry for each position")
        listed = np.asarray(order)
        if not np.array_equal(np.sort(listed[listed != k]), np.arange(k)):
            raise ValueError(f"A packed weight's order must name each of its {k} inputs once.")
    return Packing(layout, group_size, stride, (-n % TILE_N, shape[1] * TILE_K - k))
