"""Times the GEMM on each encoding and with FP8 activations, on a Hopper GPU.

    python -m benchmarks.encodings --out encodings.json

PyTorch and Humming are timed beside it if they are installed. Each result is checked first.
"""

import argparse
import functools
import importlib.util
import json
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jquant
from benchmarks import runner, timing
from benchmarks.tables import cells, grid, markdown
from pallas_kernels import NF4_LEVELS

SHAPES = ((4096, 4096), (4096, 28672), (14336, 4096))  # K and N
MANY_ROWS = 256, 4096
ROWS = 1, 16, 128, *MANY_ROWS
DISTINCT = 256  # A weight repeats this many rows, which keeps the float64 product short.

E4M3 = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn)


class Variant(NamedTuple):
    encoding: str
    group_size: int
    activations: str | None = None

    @property
    def row_counts(self) -> tuple[int, ...]:
        return MANY_ROWS if self.activations else ROWS


VARIANTS = {
    "4-bit": Variant("int", 128),
    "FP8": Variant("fp8", 128),
    "NVFP4": Variant("nvfp4", 16),
    "MXFP4": Variant("mxfp4", 32),
    "NF4": Variant("nf4", 64),
    "4-bit, FP8 x": Variant("int", 128, "fp8"),
    "FP8, FP8 x": Variant("fp8", 128, "fp8"),
}
IN_HUMMING = VARIANTS.keys() - {"4-bit", "NF4"}  # `benchmarks.gemm` has its 4-bit integers.


def random_rows(v: Variant, k: int) -> tuple[jquant.QuantizedArray, np.ndarray]:
    """`DISTINCT` rows, packed and in float64."""
    rng, options = np.random.default_rng(0), {"group_size": v.group_size, "encoding": v.encoding}
    codes = rng.integers(0, 16, (DISTINCT, k), np.uint8)
    scales = rng.uniform(2e-3, 6e-3, (DISTINCT, k // v.group_size)).astype(np.float32)
    if v.encoding == "int":
        values, scales, options["bits"] = codes - 8.0, scales.astype(jnp.bfloat16), 4
    elif v.encoding == "fp8":
        values = (64 * rng.standard_normal(codes.shape)).astype(E4M3.dtype)
        codes = values.view(np.uint8)
    elif v.encoding == "nf4":
        values = NF4_LEVELS[codes]
    else:
        dtype = E4M3.dtype if v.encoding == "nvfp4" else ml_dtypes.float8_e8m0fnu
        values, scales = E2M1[codes], (16 * scales).astype(dtype)
    exact = values.astype(np.float64) * scales.astype(np.float64).repeat(v.group_size, axis=1)
    return jquant.QuantizedArray.from_codes(codes, scales, **options), exact


def cases(name: str, k: int, n: int) -> Iterator[runner.Case]:
    v = VARIANTS[name]
    rows, exact = random_rows(v, k)
    w = jax.tree.map(lambda tiles: jax.device_put(np.tile(tiles, (n // DISTINCT, 1, 1))), rows)
    copies = timing.rotation(w)
    options: dict[str, Any] = {"activations": v.activations, "implementation": "mosaic_gpu"}
    multiply = jax.jit(lambda x, w: jquant.matmul(x, w.T, **options))

    def case(m: int) -> runner.Case:
        host_x = np.random.default_rng(0).standard_normal((m, k), np.float32).astype(jnp.bfloat16)
        x, some = jax.device_put(host_x), slice(None, None, max(m // 16, 1))

        def call(i: int) -> jax.Array:
            return multiply(x, copies[i % len(copies)])

        def check() -> float:
            want = np.tile(host_x[some].astype(np.float64) @ exact.T, n // DISTINCT)
            error = np.linalg.norm(np.asarray(call(0))[some].astype(np.float64) - want)
            # E4M3 has four significant bits, which errs by 2.6% (root mean square).
            return runner.require(error / np.linalg.norm(want), 3e-2 if v.activations else 5e-3)

        calls = timing.calls_for(len(copies), 2 * m * k * n)
        labels = {"who": name, "K": k, "N": n, "M": m}
        return runner.Case(labels, check, lambda: timing.kernel_microseconds(call, calls))

    return map(case, v.row_counts)


def own_cases(name: str) -> Iterator[runner.Case]:
    return (case for shape in SHAPES for case in cases(name, *shape))


def torch_cases() -> Iterator[runner.Case]:
    from benchmarks import encoding_peers, gemm_peers  # Only the peers' processes import PyTorch.

    yield from gemm_peers.cases("cuBLAS", SHAPES, ROWS)
    yield from encoding_peers.cases("_scaled_mm", encoding_peers.scaled_mm, SHAPES, MANY_ROWS)


def humming_cases(name: str) -> Iterator[runner.Case]:
    from benchmarks import encoding_peers

    v = VARIANTS[name]
    prepare = functools.partial(encoding_peers.humming, *v)
    return encoding_peers.cases(f"Humming {name}", prepare, SHAPES, v.row_counts)


def speed_ups(rows: Sequence[runner.Row]) -> str:
    """Geometric means over the shapes, for each variant and each peer that was timed."""
    table = cells(rows, ("M", "K", "N"))

    def mean(name: str, peer: str, m: int) -> str:
        lines = [table.get((m, *shape), {}) for shape in SHAPES]
        if not all(name in times and peer in times for times in lines):
            return "–"
        return f"{statistics.geometric_mean(times[peer] / times[name] for times in lines):.2f}"

    pairs = [(name, peer) for name in VARIANTS for peer in (f"Humming {name}", "cuBLAS")]
    lines = ([*pair, *(mean(*pair, m) for m in ROWS)] for pair in pairs)
    header = ["weights", "against", *(f"M = {m}" for m in ROWS)]
    return grid(header, (line for line in lines if set(line[2:]) != {"–"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    args = parser.parse_args()

    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
    jobs: list[runner.Job] = [functools.partial(own_cases, name) for name in args.variants]
    if importlib.util.find_spec("torch"):
        jobs.append(torch_cases)
    if importlib.util.find_spec("humming"):
        jobs += [functools.partial(humming_cases, n) for n in args.variants if n in IN_HUMMING]
    rows = runner.run(jobs)
    if args.out:
        args.out.write_text(json.dumps({"card": timing.card(), "rows": rows}))
    print(f"Kernel time in µs on an {timing.card()}.\n\n{markdown(rows, ('K', 'N', 'M'))}")
    print(f"\nSpeed-ups.\n\n{speed_ups(rows)}")


if __name__ == "__main__":
    main()
