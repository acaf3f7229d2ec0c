"""What attention, a delta net and an MLP have in common: ``writer(f(readers(norm(x))))``."""

from typing import Any, ClassVar, Protocol

import jax

from jquant.layers.linear import Compute
from jquant.layers.module import Block, Module
from jquant.layers.norm import Norm
from jquant.layers.rope import Positions


class Sublayer(Protocol):
    """A part of a block. It must be hashable, since `jit` takes it as a static argument.

    Attributes:
        norm, post_norm: On its input and on its output, if it has them.
        readers, writer: Its modules' names.
        joined: The attribute of `Block` that holds the readers: as a tuple of one `Linear` where
            they could be concatenated, else of one for each.
    """

    joined: ClassVar[str]
    writer: ClassVar[str]

    @property
    def norm(self) -> Norm | None: ...

    @property
    def post_norm(self) -> Norm | None: ...

    @property
    def readers(self) -> tuple[str, ...]: ...

    def modules(self) -> list[Module]:
        """All but `post_norm`."""

    def writer_input(
        self, block: Block, x: jax.Array, cache: Any, positions: Positions, compute: Compute
    ) -> tuple[jax.Array, Any]:
        """``f(readers(norm(x)))`` for x ``[batch, time, hidden]``, and the cache after it."""
