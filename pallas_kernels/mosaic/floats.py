"""Floats in 32-bit registers, in inline PTX: pairs of 16-bit ones, and float32 scalars."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.mosaic import ptx

BOTH = 0x00010001  # Multiplying by this copies a 16-bit value into both halves of a word.


class PairMath:
    """Arithmetic on two 16-bit floats in a word. Operands are whatever `ptx.raw` takes."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.name = dtype, "f16" if dtype == jnp.float16 else "bf16"
        self._fma_only = dtype == jnp.bfloat16 and mgpu.utils.get_arch().major < 9

    def constant(self, value: float) -> int:
        """The word that holds `value` in both halves."""
        return int(np.array(value, self.dtype).view(np.uint16)) * BOTH

    def pair(self, low: Any, high: Any) -> ir.Value:
        """Two float32 values, rounded."""
        return ptx.pure(f"cvt.rn.{self.name}x2.f32 $0, $2, $1;", low, high)

    def splat(self, value: Any) -> ir.Value:
        """A float32, rounded, in both halves."""
        return self.pair(value, value)

    def half(self, word: Any, which: int) -> ir.Value:
        """The low (0) or high (1) half of a word, in both halves."""
        text = "{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; mov.b32 $0, {{h{0}, h{0}}}; }}"
        return ptx.pure(text.format(which), word)

    def fma(self, a: Any, b: Any, c: Any) -> ir.Value:
        return ptx.pure(f"fma.rn.{self.name}x2 $0, $1, $2, $3;", a, b, c)

    def sub(self, a: Any, b: Any) -> ir.Value:
        if self._fma_only:
            return self.fma(b, self.constant(-1.0), a)
        return ptx.pure(f"sub.rn.{self.name}x2 $0, $1, $2;", a, b)

    def mul(self, a: Any, b: Any) -> ir.Value:
        if self._fma_only:
            return self.fma(a, b, self.constant(-0.0))
        return ptx.pure(f"mul.rn.{self.name}x2 $0, $1, $2;", a, b)


def widen(pattern: ir.Value, dtype: str) -> ir.Value:
    """The float32 value of a number of `dtype` in a word's low bits."""
    if dtype == "float16":
        text = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, low; }"
        return ptx.pure(text, pattern, out="f32")
    if dtype == "bfloat16":
        pattern = arith.shli(pattern, ptx.raw(16))
    return arith.bitcast(ir.F32Type.get(), pattern)


def sigmoid(x: Any) -> Any:
    """Of a float32 scalar, by approximate instructions."""
    power = ptx.floating(
        ptx.pure("ex2.approx.ftz.f32 $0, $1;", x * -np.log2(np.e).item(), out="f32")
    )
    return ptx.floating(ptx.pure("rcp.approx.ftz.f32 $0, $1;", power + 1.0, out="f32"))


def widen_all(words: list[ir.Value], dtype: np.dtype) -> list[Any]:
    """The float32 scalars for all numbers in the result of `ptx.load_global`."""
    bits = 8 * dtype.itemsize
    patterns = ptx.fields(words, len(words) * 32 // bits, bits)
    return [ptx.floating(widen(pattern, dtype.name)) for pattern in patterns]


def add_up(terms: Sequence[Any]) -> Any:
    """In a fixed order, by halves, so that the additions need not wait for each other."""
    if len(terms) <= 2:
        return functools.reduce(operator.add, terms)
    return add_up(terms[: len(terms) // 2]) + add_up(terms[len(terms) // 2 :])
