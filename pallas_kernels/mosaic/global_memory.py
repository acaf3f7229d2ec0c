"""Reads of global memory by a single thread. Below Pallas."""

from typing import Any, NamedTuple

import numpy as np
from jaxlib.mlir import ir

from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import widen_all


class Operand(NamedTuple):
    """An array in global memory."""

    start: ir.Value
    dtype: np.dtype

    def row(self, index: Any, width: int) -> "Operand":
        """The `index`-th row, if a row has `width` values."""
        return self._replace(start=ptx.advance(self.start, index, width * self.dtype.itemsize))

    def load(self, index: Any, count: int) -> list[ir.Value]:
        """The words of the `index`-th piece of `count` values."""
        size = count * self.dtype.itemsize
        return ptx.load_global(ptx.advance(self.start, index, size), size)

    def values(self, words: list[ir.Value], count: int) -> list[Any]:
        """What `load` gave, in float32."""
        return widen_all(words, self.dtype)[:count]

    def read(self, index: Any, count: int) -> list[Any]:
        """`load` and `values` at once, where no other work can fill the wait."""
        return self.values(self.load(index, count), count)
