"""The cheapest product of each kind of configuration that real layers can be given.

The search takes most of a minute, so its result is kept. After a change to the heuristics:

    python -m tests.smoke.kinds > tests/smoke/kinds.jsonl
"""

import dataclasses
import itertools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jquant
from pallas_kernels.gemm.activations import FEWEST_ROWS
from pallas_kernels.gemm.config import FEW_ROWS, Problem, Schedule
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.gemm.heuristics import select
from pallas_kernels.layout.tiles import Layout

# Hidden size, queries, keys, MLP width, vocabulary.
MODELS = {
    "SmolLM2-135M": (576, 576, 192, 1536, 49152),
    "Qwen2.5-0.5B": (896, 896, 128, 4864, 151936),
    "TinyLlama-1.1B": (2048, 2048, 256, 5632, 32000),
    "Qwen3-4B": (2560, 4096, 1024, 9728, 151936),
    "Qwen2.5-7B": (3584, 3584, 512, 18944, 152064),
    "Llama-3.1-8B": (4096, 4096, 1024, 14336, 128256),
    "Llama-3.1-70B": (8192, 8192, 1024, 28672, 128256),
}
# Past FEW_ROWS the choice depends only on ceil(M / 8), so these stand for every M up to 4096.
FEW, MANY = range(1, FEW_ROWS + 1), range(FEW_ROWS + 5, 4097, 8)


class Case(NamedTuple):
    m: int
    k: int
    n: int
    ops: str = ""
    bits: int = 4
    group_size: int = 128
    dtype: str = "bfloat16"  # Of x. The scales are bfloat16.
    batch_invariant: bool = False
    target: str = "sm_90"
    activations: str = ""

    def __str__(self):
        return "-".join(str(value).replace(" ", "+") for value in self if value)


def layers():
    """(K, N, fused ops) of each product in a decoder."""
    for hidden, queries, keys, width, vocab in MODELS.values():
        yield hidden, queries + 2 * keys, "norm"
        yield hidden, queries + 2 * keys, "norm bias"
        yield queries, hidden, "residual"
        yield hidden, 2 * width, "norm gated"
        yield width, hidden, "residual"
        yield hidden, keys, ""  # Not joined.
        yield hidden, width, ""
        yield hidden, vocab, ""


def all_cases():
    for k, n, ops in sorted(set(layers())):
        yield from (Case(m, k, n, ops) for m in FEW)
        yield from (Case(m, k, n) for m in MANY)
        gate = "gated" if "gated" in ops else ""  # Nothing else changes the kernel for many rows.
        yield from (Case(m, k, n, gate) for m in MANY[::4] if gate)
        yield from (Case(m, k, n, gate, activations="fp8") for m in MANY[::4] if m >= FEWEST_ROWS)
        for m in 5, 13:
            yield from (Case(m, k, n, ops, bits) for bits in (3, 8))
            yield Case(m, k, n, ops, group_size=32)
        for m, group_size in itertools.product((1, 13, 29, 101, 509), (32, 128)):
            yield Case(m, k, n, group_size=group_size, batch_invariant=True)
            yield Case(m, k, n, group_size=group_size, dtype="float16")
        yield from (Case(m, k, n, target="sm_80") for m in (5, 13, 29, 509, 4093))


def kind_of(case):
    """What decides a kernel's branches, barriers and stores. Mere sizes are left out."""
    layout = Layout(case.bits, case.group_size, "bfloat16")
    problem = Problem(case.m, case.k, case.n, jnp.dtype(case.dtype), layout)
    array = jax.ShapeDtypeStruct((), case.dtype)
    arrays = [array if name in case.ops else None for name in ("norm", "bias", "residual")]
    with jquant.gpu_target(case.target):
        kernel, c, inside, _ = select(
            problem,
            Fusion(*arrays, gated="gated" in case.ops),
            case.batch_invariant,
            bool(case.activations),
        )
    problem = inside.applied_to(problem)
    if kernel in ("gemv", "resident", "ordered"):
        loops = c.iterations(problem) > 1 or c.jobs(problem) > c.blocks
        return kernel, inside, case.m > 1, c.strips, c.workers < c.warps, loops
    s, height = Schedule(problem, c), (c.rows > 32) + (c.rows > 128)
    outline = dataclasses.replace(
        c,
        rows=height,
        stages=0,
        split=min(c.split, 3),
        blocks=s.persistent,
        columns=bool(c.columns),
        segment=bool(c.segment),
    )
    return kernel, inside, outline, s.reuses_stages, s.overhangs_k


def one_of_each_kind():
    by_cost = sorted(set(all_cases()), key=lambda case: (case.m * case.k * case.n, case))
    cheapest = {kind_of(case): case for case in reversed(by_cost)}
    return sorted(cheapest.values())


if __name__ == "__main__":
    print(*map(json.dumps, one_of_each_kind()), sep="\n")
