"""Which of a model's weights are quantized, and how."""

import dataclasses
from collections.abc import Collection
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jquant.array import QuantizedArray
from jquant.packed import checks, meshes
from jquant.packed.checks import EncodingName
from jquant.quantization.rounding import GroupSize, check_dense, round_matrix
from pallas_kernels import BITS, is_traced

# "embedding" includes the output head. The last two are never rounded: norms and biases, and small
# layers that much depends on, such as routers.
Role = Literal["linear", "embedding", "dense", "dense_linear"]
_AUTO_GROUP_SIZES = (128, 64, 32)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The widths for linear layers and for embeddings, where None leaves them dense.

    `encoding` is that of the linear layers, and needs no `bits`; embeddings are always integers.
    With `float16_scales`, bfloat16 weights get float16 scales if their own would not convert
    exactly, for the integer formats that hold no other type. `for_inputs` sets
    `embedding_group_size`, which is `group_size` unless that was left to the encoding.
    """

    bits: int | None
    embedding_bits: int | None
    group_size: GroupSize
    symmetric: bool = False
    float16_scales: bool = False
    encoding: EncodingName = "int"
    embedding_group_size: GroupSize = "auto"

    def __post_init__(self) -> None:
        for name, bits in ("bits", self.bits), ("embedding_bits", self.embedding_bits):
            if bits is not None and (bits not in BITS or isinstance(bits, float)):
                raise ValueError(f"{name} must be one of {BITS}, or None; got {bits!r}.")
        if self.group_size != "auto":
            checks.check_group_size(self.group_size)
        if checks.check_encoding(self.encoding) != "int":
            bits, _ = checks.check_scheme(self.encoding, self.bits, self.group_size)
            object.__setattr__(self, "bits", bits)

    def bits_for(self, role: Role) -> int | None:
        return {"linear": self.bits, "embedding": self.embedding_bits}.get(role)

    def for_inputs(self, in_features: Collection[int]) -> Self:
        """Makes "auto" the largest usual group size that divides them all, or else 32.

        An encoding other than integers keeps its own.
        """
        if self.group_size != "auto":
            return self
        fitting = (size for size in _AUTO_GROUP_SIZES if all(k % size == 0 for k in in_features))
        chosen = next(fitting, _AUTO_GROUP_SIZES[-1])
        own = chosen if self.encoding == "int" else checks.FLOAT_ENCODINGS[self.encoding].group_size
        return dataclasses.replace(self, group_size=own, embedding_group_size=chosen)

    def scheme_for(self, role: Role) -> tuple[EncodingName, int, int | None] | None:
        """The encoding, width and group size of a role; None if it stays dense."""
        if (bits := self.bits_for(role)) is None:
            return None
        if role == "linear":
            return self.encoding, *checks.check_scheme(self.encoding, bits, self.group_size)
        size = self.group_size if self.embedding_group_size == "auto" else self.embedding_group_size
        return "int", bits, checks.check_group_size(size)

    def round(
        self, name: str, role: Role, dense: jax.Array, global_scale: jax.Array | None = None
    ) -> QuantizedArray | jax.Array:
        """`dense` ``[..., out, in]``, quantized if its role has a width, and sharded as it was.

        `global_scale` is for an NVFP4 weight that shares one with others.
        """
        if (scheme := self.scheme_for(role)) is None:
            return dense
        placed = None if is_traced(dense) else getattr(dense, "sharding", None)
        try:
            w = self._round(meshes.replicated(dense), scheme, global_scale)
            return w.shard(placed) if isinstance(placed, NamedSharding) else w
        except ValueError as error:
            raise ValueError(f"{name} cannot be quantized: {error}") from error

    def _round(
        self,
        dense: jax.Array,
        scheme: tuple[EncodingName, int, int | None],
        global_scale: jax.Array | None = None,
    ) -> QuantizedArray:
        w = round_matrix(check_dense(dense, or_stack=True), *scheme, self.symmetric, global_scale)
        if not self.float16_scales or w.encoding != "int" or w.dtype == jnp.float16:
            return w
        scales = np.asarray(w.to_codes().scales, np.float32)
        with np.errstate(over="ignore"):
            is_exact = np.array_equal(scales.astype(np.float16), scales)
        return w if is_exact else self._round(dense.astype(jnp.float32), scheme)
