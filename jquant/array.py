"""A quantized weight as one value."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.typing import ArrayLike, DTypeLike

from jquant.ops import transforms
from jquant.ops.api import matmul
from jquant.packed import checks, joining, serialization, sharding, stacks
from jquant.packed.checks import EncodingName
from jquant.packed.codes import (
    E4M3,
    Codes,
    FloatCodes,
    pack_floats,
    pack_integers,
    pack_stack,
    unpack,
)
from jquant.packed.packing import Packing
from jquant.packed.weight import PackedWeight, Split
from pallas_kernels import as_array, cdiv, check_dtype, check_integers, check_shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """A quantized matrix with PyTorch's shape ``[out, in]``, or a stack of them, packed in tiles.

    Build one with `jquant.quantize`, `jquant.load` or `from_codes`, and use it as ``x @ w.T`` or
    through `jquant.take`. It is a pytree whose leaves are all integers, so optimizers and dtype
    casts leave it alone, and it never turns into a dense array unless `dequantize` is called.
    """

    # The fields of `PackedWeight`, under the names that pytree checkpoints record. The first has
    # the layout version, so that tiles of another version cannot be restored unnoticed.
    _tiles_v1: jax.Array
    _order: jax.Array | None
    _packing: Packing = dataclasses.field(metadata={"static": True})
    _transposed: bool = dataclasses.field(default=False, metadata={"static": True})
    _split: Split | None = dataclasses.field(default=None, metadata={"static": True})
    _grid: dict[str, ArrayLike] | None = None

    __array_ufunc__ = None  # NumPy then leaves `array @ w.T` to __rmatmul__.

    @property
    def packed(self) -> PackedWeight:
        """The same arrays, as the library's inner layers take them."""
        static = self._packing, self._transposed, self._split
        return PackedWeight(self._tiles_v1, self._order, *static, self._grid)

    @classmethod
    def from_packed(cls, w: PackedWeight) -> Self:
        """Undoes `packed`."""
        return cls(w.tiles, w.order, w.packing, w.transposed, w.split, w.grid)

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        scales: ArrayLike,
        zeros: ArrayLike | None = None,
        *,
        bits: int | None = None,
        group_size: int | Literal["auto"] | None = "auto",
        g_idx: ArrayLike | None = None,
        encoding: EncodingName = "int",
        global_scale: ArrayLike | None = None,
    ) -> Self:
        """Packs the weight that `Codes` describes, or for other encodings `FloatCodes`.

        For a stack, each array has its leading axes too. Its matrices may share one `g_idx`, and a
        scalar `global_scale`.

        Args:
            codes: Integers ``[out, in]`` from 0 to ``2**bits - 1``; for FP8, or float8_e4m3fn.
            scales: ``[out, groups]``; float16, bfloat16 and float32 are kept exactly. NVFP4's are
                float8_e4m3fn and MXFP4's float8_e8m0fnu, or the same bytes as uint8.
            zeros: Integers ``[out, groups]`` from 0 to ``2**bits``; by default ``2**(bits - 1)``.
            bits: 2, 3, 4 or 8. Only ``"int"`` needs it.
            group_size: Inputs in a group, the last of which may be short; None for a whole row.
                Only ``"int"`` needs it: the others have 128, 16, 32 and 64, in the order below.
            g_idx: The group of each input, for act-order. It must not be traced.
            encoding: ``"int"``, ``"fp8"``, ``"nvfp4"``, ``"mxfp4"`` or ``"nf4"``.
            global_scale: NVFP4's second factor: a scalar, or one for each output.
        """
        bits, group_size = checks.check_scheme(encoding, bits, group_size)
        codes = as_array(codes)
        checks.check_matrix("codes", codes, or_stack=True)
        codes = codes.view(np.uint8) if encoding == "fp8" and codes.dtype.name == E4M3 else codes
        check_integers("codes", codes, 2**bits - 1)
        source = codes.astype(np.uint8, copy=False), codes.shape[-1], scales
        return cls._pack(source, zeros, bits, group_size, g_idx, encoding, global_scale)

    @classmethod
    def from_words(
        cls,
        words: ArrayLike,
        scales: ArrayLike,
        zeros: ArrayLike | None = None,
        *,
        in_features: int,
        bits: int | None = None,
        group_size: int | Literal["auto"] | None = "auto",
        g_idx: ArrayLike | None = None,
        encoding: EncodingName = "int",
        global_scale: ArrayLike | None = None,
    ) -> Self:
        """As `from_codes`, but each row of codes is a little-endian bit stream of 32-bit words."""
        bits, group_size = checks.check_scheme(encoding, bits, group_size)
        words = as_array(words)
        checks.check_matrix("words", words, or_stack=True)
        check_dtype("words", words)
        wanted = *words.shape[:-1], cdiv(in_features * bits, 32)
        check_shape("words", words, wanted, f"{in_features} codes of {bits} bits a row")
        source = words, in_features, scales
        return cls._pack(source, zeros, bits, group_size, g_idx, encoding, global_scale)

    @classmethod
    def _pack(
        cls,
        source: tuple[Any, int, Any],
        zeros: Any,
        bits: int,
        group_size: int | None,
        g_idx: Any,
        encoding: str,
        global_scale: Any,
    ) -> Self:
        """`source` has the codes or words, the number of inputs, and the scales."""
        if global_scale is not None and encoding != "nvfp4":
            raise ValueError(f'global_scale belongs to encoding="nvfp4", not to "{encoding}".')
        if encoding != "int" and (zeros is not None or g_idx is not None):
            raise ValueError(f'encoding="{encoding}" has no zero points and no g_idx.')
        codes, k, scales = source

        def pack(codes: Any, scales: Any, zeros: Any, g_idx: Any, factor: Any) -> PackedWeight:
            if encoding == "int":
                return pack_integers(codes, k, scales, zeros, bits, group_size, g_idx)
            return pack_floats(codes, k, scales, factor, encoding, group_size)

        return cls.from_packed(pack_stack(pack, codes, scales, zeros, g_idx, global_scale))

    @property
    def shape(self) -> tuple[int, ...]:
        """``[out, in]``, or ``[in, out]`` for ``w.T``, after the leading axes of a stack."""
        return self.packed.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The scales' dtype, and the default for `dequantize` and `jquant.take`.

        For NVFP4 it is float32, and for MXFP4 bfloat16, which holds its weights exactly.
        """
        return self.packed.dtype

    @property
    def encoding(self) -> str:
        """What a code means: ``"int"``, ``"fp8"``, ``"nvfp4"``, ``"mxfp4"`` or ``"nf4"``."""
        return self._packing.layout.encoding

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
        return self.packed.nbytes

    @property
    def T(self) -> Self:
        """The transpose. No data moves."""
        return dataclasses.replace(self, _transposed=not self._transposed)

    @property
    def mT(self) -> Self:
        """The transpose of each matrix of a stack. It is the same as `T`."""
        return self.T

    @property
    def sharding(self) -> Sharding:
        """Where the weight lives, with a spec over the axes of `shape`."""
        return sharding.of(self.packed)

    def shard(self, named_sharding: NamedSharding) -> Self:
        """The same weight, spread over a mesh. Products with it then move no weight.

        The spec is over the axes of `shape`: ``P("model", None)`` splits the outputs of
        ``[out, in]``, and ``P(None, "model")`` its inputs, which must fall into whole groups.
        ``P("model")`` gives each device some matrices of a stack ``[experts, out, in]``.
        """
        return self.from_packed(sharding.shard(self.packed, named_sharding))

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The dense weight: computed in float32, where 16-bit scales are exact, rounded once."""
        dtype = checks.check_float_dtype(self.dtype if dtype is None else dtype)
        dense = transforms.dequantize(sharding.as_placed(self.packed.check_intact()), dtype)
        return dense.mT if self._transposed else dense

    def to_codes(self) -> Codes | FloatCodes:
        """What `from_codes` takes, as ``[out, in]`` and ``[out, groups]`` even for ``w.T``."""
        return unpack(sharding.unsharded(self.packed.check_intact()))

    def to_stored(self) -> tuple[dict[str, jax.Array], dict[str, Any]]:
        """The packed arrays, and a description in JSON types, for `from_stored`."""
        return serialization.describe(sharding.unsharded(self.packed.check_intact()))

    @classmethod
    def from_stored(cls, arrays: Mapping[str, Any], description: Mapping[str, Any]) -> Self:
        """Rebuilds what `to_stored` gave, with no repacking. Raises ValueError if it is damaged."""
        return cls.from_packed(serialization.read(arrays, description))

    def __getitem__(self, key: Any) -> Self:
        """Picks from the leading axes of a stack, by integers and slices. No matrix is repacked.

        An integer may be traced. One that is then out of range picks the nearest matrix, as it
        would of a `jax.Array`.
        """
        return self.from_packed(stacks.index(sharding.as_placed(self.packed), key))

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # Also where jax.tree.map has left no arrays for __len__ to measure.

    def __rmatmul__(self, x: ArrayLike) -> jax.Array:
        return matmul(x, self)

    def __matmul__(self, x: ArrayLike) -> jax.Array:
        columns = jnp.asarray(x)
        return columns @ self.T if columns.ndim < 2 else (columns.mT @ self.T).mT

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A QuantizedArray is not converted implicitly: call w.dequantize().")

    def __repr__(self) -> str:
        return repr(self.packed)


serialization.register_for_export(QuantizedArray)


def concatenate(weights: Iterable[QuantizedArray]) -> QuantizedArray:
    """The rows of several weights ``[out, in]`` as one weight, so that one product serves them all.

    Their inputs, encoding, bits, group size, scales' dtype and act-order must agree. No value
    changes: each part keeps its own scales. Stacks are joined matrix by matrix.
    """
    return QuantizedArray.from_packed(joining.concatenate(_listed("concatenate", weights)))


def stack(weights: Iterable[QuantizedArray]) -> QuantizedArray:
    """Several weights of one shape as a stack ``[len(weights), ...]``, such as a layer's experts.

    Their encoding, bits, group size and scales' dtype must agree. No value changes: each keeps its
    own act-order and global scale.
    """
    return QuantizedArray.from_packed(joining.stack(_listed("stack", weights)))


def _listed(operation: str, weights: Iterable[QuantizedArray]) -> list[PackedWeight]:
    if not isinstance(weights, Iterable) or not (weights := list(weights)):
        raise ValueError(f"{operation} takes a list of weights, not empty; got {weights!r}.")
    for w in weights:
        if not isinstance(w, QuantizedArray):
            raise TypeError(f"{operation} joins QuantizedArrays; got {type(w).__name__}.")
    return [w.packed.check_intact() for w in weights]
