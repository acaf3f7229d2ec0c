"""The products of a function that `quantize_function` has converted, against direct `matmul` calls.

python -m benchmarks.converted [--out FILE]

Each is written as models write it, with an 8B model's sizes. The time is that of all the kernels
that a call launches, so any copy or transpose that the conversion adds is counted.
"""

import argparse
import functools
import json
import math
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from benchmarks import runner, timing
from benchmarks.tables import grid

ROWS = 1, 16, 2048
# An einsum's subscripts, the parameter's shape, and the parameter's axes as [out..., in...].
PRODUCTS = {
    "a kernel [in, out]": ("btd,df->btf", (4096, 14336), (1, 0)),
    "into heads": ("btd,ndh->btnh", (32, 4096, 128), (0, 2, 1)),
    "out of heads": ("btnh,nhd->btd", (32, 128, 4096), (2, 0, 1)),
    "gate and up": ("btd,gfd->btgf", (2, 14336, 4096), (0, 1, 2)),
}


def cases(name: str) -> Iterator[runner.Case]:
    subscripts, shape, axes = PRODUCTS[name]
    of_x, of_w = subscripts.partition("->")[0].split(",")
    features = [shape[of_w.index(letter)] for letter in of_x[2:]]
    dense = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    weight = jquant.quantize(dense.transpose(axes).reshape(-1, math.prod(features)))
    example = jnp.zeros((1, 1, *features), jnp.bfloat16)
    apply, quantized = jquant.quantize_function(
        lambda w, x: jnp.einsum(subscripts, x, w), dense, example
    )
    direct = jax.jit(lambda w, x: jquant.matmul(x, w.T))
    converted, copies = jax.jit(apply), timing.rotation((quantized, weight))
    for rows in ROWS:
        x = jax.random.normal(jax.random.key(1), (1, rows, *features), jnp.bfloat16)
        flat = x.reshape(rows, -1)
        calls = {
            "converted": lambda i, x=x: converted(copies[i % len(copies)][0], x),
            "matmul": lambda i, x=flat: direct(copies[i % len(copies)][1], x),
        }
        count = timing.calls_for(len(copies), 2 * rows * dense.size)
        for who, call in calls.items():
            yield runner.Case(
                {"product": name, "rows": rows, "who": who},
                functools.partial(difference, call, calls["matmul"]),
                functools.partial(timing.kernel_microseconds, call, count),
            )


def difference(call: Callable[[int], Any], direct: Callable[[int], Any]) -> float:
    found, expected = (np.asarray(f(0), np.float32).ravel() for f in (call, direct))
    return runner.require(float(np.linalg.norm(found - expected) / np.linalg.norm(expected)), 1e-2)


def all_cases() -> Iterator[runner.Case]:
    for name in PRODUCTS:
        yield from cases(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, help="a JSON file for the results")
    args = parser.parse_args()

    results = runner.run([all_cases])
    if failures := [row for row in results if "failure" in row]:
        raise SystemExit(f"Failed: {failures}")
    us = {(row["product"], row["rows"], row["who"]): row["us"] for row in results}

    def cell(name: str, rows: int) -> str:
        ours, direct = us[name, rows, "converted"], us[name, rows, "matmul"]
        return f"{ours:.1f} ({ours / direct:.2f}×)"

    lines = ([name, f"`{PRODUCTS[name][0]}`", *(cell(name, m) for m in ROWS)] for name in PRODUCTS)
    print(f"{timing.card()}, jax {jax.__version__}; µs, and as a multiple of matmul's", end="\n\n")
    print(grid(["product", "einsum", *(f"M = {rows}" for rows in ROWS)], lines))
    if args.out:
        result = {"card": timing.card(), "jax": jax.__version__, "rows": results}
        args.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
