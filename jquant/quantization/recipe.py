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
from jquant.quantization.rounding import quantize
from pallas_kernels import BITS, is_traced

GroupSize = int | Literal["auto"] | None
# "embedding" includes the output head. "dense" is never quantized: norms and biases.
Role = Literal["linear", "embedding", "dense"]
_AUTO_GROUP_SIZES = (128, 64, 32)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The widths for linear layers and for embeddings, where None leaves them dense.

    With `float16_scales`, bfloat16 weights get float16 scales if their own would not convert
    exactly, for the formats that hold no other type.
    """

    bits: int | None
    embedding_bits: int | None
    group_size: GroupSize
    symmetric: bool = False
    float16_scales: bool = False

    def __post_init__(self) -> None:
        for name, bits in ("bits", self.bits), ("embedding_bits", self.embedding_bits):
            if bits is not None and (bits not in BITS or isinstance(bits, float)):
                raise ValueError(f"{name} must be one of {BITS}, or None; got {bits!r}.")
        if self.group_size != "auto":
            checks.check_group_size(self.group_size)

    def bits_for(self, role: Role) -> int | None:
        return {"linear": self.bits, "embedding": self.embedding_bits, "dense": None}[role]

    def for_inputs(self, in_features: Collection[int]) -> Self:
        """Makes "auto" the largest usual group size that divides them all, or else 32."""
        fitting = (size for size in _AUTO_GROUP_SIZES if all(k % size == 0 for k in in_features))
        chosen = next(fitting, _AUTO_GROUP_SIZES[-1])
        return dataclasses.replace(self, group_size=chosen) if self.group_size == "auto" else self

    def round(self, name: str, role: Role, dense: jax.Array) -> QuantizedArray | jax.Array:
        """`dense` ``[..., out, in]``, quantized if its role has a width, and sharded as it was."""
        if (bits := self.bits_for(role)) is None:
            return dense
        placed = None if is_traced(dense) else getattr(dense, "sharding", None)
        try:
            w = self._round(meshes.replicated(dense), bits)
            return w.shard(placed) if isinstance(placed, NamedSharding) else w
        except ValueError as error:
            raise ValueError(f"{name} cannot be quantized: {error}") from error

    def _round(self, dense: jax.Array, bits: int) -> QuantizedArray:
        if dense.ndim > 2:
            layers = [self._round(layer, bits) for layer in dense]
            return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
        size = checks.check_group_size(self.group_size)
        w = quantize(dense, bits=bits, group_size=size, symmetric=self.symmetric)
        if not self.float16_scales or w.dtype == jnp.float16:
            return w
        scales = np.asarray(w.to_codes().scales, np.float32)
        with np.errstate(over="ignore"):
            is_exact = np.array_equal(scales.astype(np.float16), scales)
        return w if is_exact else self._round(dense.astype(jnp.float32), bits)
