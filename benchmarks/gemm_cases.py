"""The GEMM benchmark's cases in JAX: jquant's kernels, and plain JAX."""

import dataclasses
import functools
import runpy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jquant
import pallas_kernels
from benchmarks import timing
from benchmarks.runner import Case, require
from pallas_kernels import pack_fields


@dataclasses.dataclass(frozen=True)
class Variant:
    """A way to hold and multiply a weight. The defaults are the headline's."""

    name: str = "jquant"
    bits: int = 4
    group_size: int = 128
    scale_dtype: str = "bfloat16"
    act_order: bool = False
    batch_invariant: bool = False
    target: str = "sm_90"
    baseline: str | None = None  # A module with pack(codes, zeros, scales) and matmul(x, packed).


@dataclasses.dataclass
class Weight:
    codes: jax.Array  # [K, N], as are the next two but for groups in place of K.
    zeros: jax.Array
    scales: jax.Array
    g_idx: np.ndarray

    @staticmethod
    def random(k: int, n: int, v: Variant) -> "Weight":
        g_idx = np.arange(k, dtype=np.int32) // v.group_size
        g_idx = np.random.default_rng(0).permutation(g_idx) if v.act_order else g_idx
        return Weight(*_random(k, n, v.bits, v.group_size, v.scale_dtype), g_idx)

    def error(self, x: np.ndarray, y: jax.Array) -> float:
        """Relative L2 error against float64, on a spread of rows and columns."""
        rows, n = np.linspace(0, len(x) - 1, min(len(x), 16)).astype(int), y.shape[1]
        columns = np.linspace(0, n - 1, 251).astype(int)
        codes, zeros, scales = (
            np.asarray(_columns(part, columns)).astype(np.float64)
            for part in (self.codes, self.zeros, self.scales)
        )
        want = x[rows].astype(np.float64) @ ((codes - zeros[self.g_idx]) * scales[self.g_idx])
        got = np.asarray(_columns(y, columns))[rows].astype(np.float64)
        return float(np.linalg.norm(got - want) / np.linalg.norm(want))


_columns = jax.jit(lambda matrix, columns: matrix[:, columns])


@functools.partial(jax.jit, static_argnums=range(5))
def _random(k: int, n: int, bits: int, group_size: int, dtype: str) -> tuple[jax.Array, ...]:
    keys, per_group = jax.random.split(jax.random.key(0, impl="rbg"), 3), (-(-k // group_size), n)
    codes = jax.random.bits(keys[0], (k, n), jnp.uint8) & (2**bits - 1)
    zeros = 2 ** (bits - 1) - (jax.random.bits(keys[1], per_group, jnp.uint8) & 1)
    return (
        codes,
        zeros,
        jax.random.uniform(keys[2], per_group, minval=2e-3, maxval=6e-3).astype(dtype),
    )


def cases(plan: Sequence[tuple[Variant, int, int, Sequence[int]]]) -> Iterator[Case]:
    """A case for each M of each ``(variant, K, N, Ms)``."""
    for variant, k, n, row_counts in plan:
        weight = Weight.random(k, n, variant)
        packed, multiply = prepare(variant, weight)
        copies = timing.rotation(packed)
        for m in row_counts:
            yield case({"who": variant.name, "K": k, "N": n, "M": m}, weight, copies, multiply)


def case(labels: dict, weight: Weight, copies: list, multiply: Callable[..., jax.Array]) -> Case:
    shape = labels["M"], labels["K"]
    host_x = np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.bfloat16)
    x = jax.device_put(host_x)

    def call(i: int) -> jax.Array:
        return multiply(x, copies[i % len(copies)])

    work = 2 * labels["M"] * labels["K"] * labels["N"]
    labels = labels | {"bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(copies[0]))}
    return Case(
        labels,
        lambda: require(weight.error(host_x, call(0)), 5e-3),
        lambda: timing.kernel_microseconds(call, timing.calls_for(len(copies), work)),
    )


def prepare(v: Variant, weight: Weight) -> tuple[Any, Callable[..., jax.Array]]:
    """The packed weight, and a function of x and that."""
    if v.baseline is not None:
        module = runpy.run_path(v.baseline)
        return module["pack"](weight.codes, weight.zeros, weight.scales), module["matmul"]
    if v.name in STORED:
        stored = _gptq_layout(weight.codes, weight.zeros, v.bits)
        return (*stored, weight.scales, jnp.asarray(weight.g_idx)), STORED[v.name]
    w = jquant.QuantizedArray.from_codes(
        weight.codes.T,
        weight.scales.T,
        weight.zeros.T,
        bits=v.bits,
        group_size=v.group_size,
        g_idx=weight.g_idx,
    )

    @jax.jit
    def multiply(x: jax.Array, w: jquant.QuantizedArray) -> jax.Array:
        with jquant.gpu_target(v.target):
            return jquant.matmul(
                x, w.T, batch_invariant=v.batch_invariant, implementation="mosaic_gpu"
            )

    return w, multiply


@functools.partial(jax.jit, static_argnums=2)
def _gptq_layout(codes: jax.Array, zeros: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    return pack_fields(codes.T, bits).T.view(jnp.int32), pack_fields(zeros - 1, bits).view(
        jnp.int32
    )


@jax.jit
def _plain_jax(x: jax.Array, stored: tuple[jax.Array, ...]) -> jax.Array:
    """What one would write without a kernel, at its best: it takes the groups as consecutive."""
    qweight, qzeros, scales, _ = stored
    (groups, n), shifts = scales.shape, jnp.arange(0, 32, 4)
    codes = (qweight[:, None] >> shifts[:, None] & 15).reshape(groups, -1, n)
    zeros = (qzeros[..., None] >> shifts & 15).reshape(groups, 1, n) + 1
    return x @ ((codes - zeros).astype(x.dtype) * scales[:, None]).reshape(-1, n)


_gptq_gemm = jax.jit(lambda x, stored: pallas_kernels.gptq_gemm(x, *stored))
STORED = {"plain JAX": _plain_jax, "gptq_gemm": _gptq_gemm, "gptq_gemm, act-order": _gptq_gemm}
