"""A packed weight as plain data. `jquant.QuantizedArray` is its public front."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jquant.packed.meshes import Axes
from jquant.packed.packing import Packing
from pallas_kernels import TILE_K, nbytes

OUTPUTS, INPUTS = 0, 1  # The axes of a weight.


class Split(NamedTuple):
    """How a weight is spread. Under `jit`, an array does not tell its automatic axes: this does.

    Attributes:
        outputs, inputs: The mesh axes that split each.
        in_features, k_tiles: The inputs of the whole weight, and its tiles along them in one piece.
        experts: The mesh axes that split the last of a stack's leading axes. A matrix that `vmap`
            or `scan` took from the stack still has them, and they mean nothing there.
    """

    outputs: Axes
    inputs: Axes
    in_features: int
    k_tiles: int
    experts: Axes = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A matrix ``[out, in]``, or a stack of them, in the kernels' tiles.

    Attributes:
        tiles: uint32 ``[..., tiles of outputs, tiles of inputs, words]``.
        order: The input at each packed position, if the inputs were sorted by group.
        transposed: Whether it stands for ``[in, out]``. The tiles are the same either way.
        split: None unless the weight was sharded.
        grid: Where sharding has rearranged the tiles, a placeholder under a name such as "2x4". A
            pytree checkpoint then does not fit a weight that is arranged otherwise.
    """

    tiles: jax.Array
    order: jax.Array | None
    packing: Packing = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})
    split: Split | None = dataclasses.field(default=None, metadata={"static": True})
    grid: dict[str, ArrayLike] | None = None

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    @property
    def out_in(self) -> tuple[int, int]:
        """The outputs and inputs of one matrix, transposed or not."""
        return self.packing.shape(self.tiles)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.tiles.shape[:-3], *self.out_in[:: -1 if self.transposed else 1]

    @property
    def ndim(self) -> int:
        return self.tiles.ndim - 1

    @property
    def dtype(self) -> np.dtype:
        return self.packing.layout.dtype

    @property
    def nbytes(self) -> int:
        return nbytes(self)

    @property
    def spread(self) -> Split:
        """`split`, with no axes if the weight was never sharded."""
        return self.split or Split((), (), self.out_in[1], self.tiles.shape[-2])

    @property
    def holds_some_inputs(self) -> bool:
        """Whether this is one device's share of an ordered weight, which may need any input."""
        return self.order is not None and self.out_in[1] < self.spread.in_features

    def check_intact(self) -> Self:
        """Checks that nothing that maps over a pytree has cast or cut the leaves."""
        tiles, order, packing = self.tiles, self.order, self.packing
        if (dtype := getattr(tiles, "dtype", type(tiles).__name__)) != np.uint32:
            raise TypeError(
                f"This QuantizedArray's packed codes are {dtype}, not uint32: they were cast, "
                "updated or filtered out with the rest of a pytree. Codes cannot be cast or "
                "trained. Cast only floating-point leaves, and differentiate the first part of "
                "jquant.nn.partition(tree)."
            )
        whole = tiles.ndim >= 3 and tiles.shape[-1] == packing.layout.words
        whole = whole and packing.outputs.fit(tiles.shape[-3])
        whole = whole and packing.inputs.fit(tiles.shape[-2])
        if whole and order is not None:
            pieces = order.shape[-2] if order.ndim == tiles.ndim else 1
            whole = pieces * order.shape[-1] == tiles.shape[-2] * TILE_K
        if not whole:
            raise ValueError(
                f"This QuantizedArray's packed codes {list(tiles.shape)} were cut where they "
                "cannot be. To spread a weight over devices, call w.shard(named_sharding), and "
                "give shard_map the same spec."
            )
        return self

    def check_matrix(self, operation: str) -> Self:
        if self.check_intact().ndim != 2:
            raise ValueError(
                f"{operation} takes one weight, not a stack {list(self.shape)}: pick one with "
                "w[i], or use jquant.ragged_dot, jax.vmap or jax.lax.scan."
            )
        return self

    def __repr__(self) -> str:
        """As users know it, since error messages print it."""
        size = self.packing.group_size
        groups = "one group per row" if size is None else f"groups of {size}"
        layout = self.packing.layout
        facts = [f"{layout.bits} bits" if layout.encoding == "int" else layout.encoding, groups]
        facts += [f"{self.dtype} scales"] * (layout.encoding not in ("nvfp4", "mxfp4"))
        facts += ["reordered"] * (self.order is not None) + ["transposed"] * self.transposed
        if self.split is not None:
            experts = self.split.experts if getattr(self.tiles, "ndim", 0) > 3 else ()
            sides = {"stack": experts, "outputs": self.split.outputs, "inputs": self.split.inputs}
            facts += [f"{s} split over {' and '.join(axes)}" for s, axes in sides.items() if axes]
        if getattr(self.tiles, "ndim", 0) >= 3:  # jax.tree.map may have put anything there.
            facts = [str(list(self.shape)), *facts, f"{self.nbytes / 1e6:.3g} MB"]
        return f"QuantizedArray({', '.join(facts)})"
