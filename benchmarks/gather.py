"""Times both gathers on a GPU: the kernel, plain JAX, and a copy of as many bytes.

python -m benchmarks.gather [--out FILE.json]
"""

import argparse
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jquant
import pallas_kernels
from benchmarks import runner, timing
from benchmarks.tables import markdown

VOCAB, GROUP = 151936, 128
ID_COUNTS = (1, 17, 256, 4096, 65536)
TABLES = ((2, 2048), (4, 2048), (4, 4096), (8, 4096))  # (bits, hidden)


def plain_jax(ids: jax.Array, packed: jax.Array, scales: jax.Array, bits: int) -> jax.Array:
    words, scale = (jnp.take(table, ids, axis=0, mode="clip") for table in (packed, scales))
    codes = (words[..., None] >> jnp.arange(0, 32, bits)) & (2**bits - 1)
    steps = (codes - 2 ** (bits - 1)).astype(scales.dtype).reshape(*scale.shape, -1)
    return (steps * scale[..., None]).reshape(len(ids), -1)


def cases(bits: int, hidden: int, counts: tuple[int, ...]) -> Iterator[runner.Case]:
    rng = np.random.default_rng(0)
    words = rng.integers(-(2**31), 2**31, (VOCAB, hidden * bits // 32), np.int32)
    scales = rng.random((VOCAB, hidden // GROUP), np.float32).astype(jnp.bfloat16)
    stored = jax.device_put((words, scales))
    w = jquant.QuantizedArray.from_words(*stored, in_features=hidden, bits=bits, group_size=GROUP)
    gather = functools.partial(pallas_kernels.dequant_gather, hidden=hidden, num_bits=bits)
    contenders = {
        "plain JAX": (functools.partial(plain_jax, bits=bits), stored),
        "dequant_gather": (gather, stored),
        "dequant_gather, kernel": (functools.partial(gather, implementation="mosaic_gpu"), stored),
        "take, xla": (lambda ids, w: jquant.take(w, ids, implementation="xla"), (w,)),
        "take": (lambda ids, w: jquant.take(w, ids), (w,)),
        "take, kernel": (lambda ids, w: jquant.take(w, ids, implementation="mosaic_gpu"), (w,)),
    }

    def case(who: str, f: Callable[..., jax.Array], tables: Any, ids: list) -> runner.Case:
        def check() -> None:
            some = np.asarray(ids[0])[-64:]
            codes = words[some][..., None] >> np.arange(0, 32, bits) & (2**bits - 1)
            steps = (codes - 2 ** (bits - 1)).astype("f4").reshape(len(some), -1, GROUP)
            want = (steps * scales[some].astype("f4")[..., None]).astype(jnp.bfloat16)
            np.testing.assert_array_equal(f(ids[0], *tables)[-64:], want.reshape(len(some), -1))

        def call(i: int) -> jax.Array:
            return f(ids[i % len(ids)], *tables)

        labels = {"who": who, "bits": bits, "hidden": hidden, "ids": len(ids[0])}
        return runner.Case(labels, check, lambda: timing.kernel_microseconds(call, len(ids)))

    for count in counts:
        ids = jax.device_put([rng.integers(0, VOCAB, count, np.int32) for _ in range(16)])
        for who, (f, tables) in contenders.items():
            yield case(who, jax.jit(f), tables, ids)
        if count == max(ID_COUNTS):
            moved = count * (words[0].nbytes + scales[0].nbytes + 2 * hidden)
            yield copy_case({"who": "copy", "bits": bits, "hidden": hidden, "ids": count}, moved)


def copy_case(labels: dict, moved: int) -> runner.Case:
    """An elementwise kernel that reads and writes `moved` bytes in all."""
    source, invert = jax.random.bits(jax.random.key(0), (moved // 8,)), jax.jit(jnp.invert)
    return runner.Case(
        labels,
        lambda: np.testing.assert_array_equal(invert(source)[-9:], ~np.asarray(source[-9:])),
        lambda: timing.kernel_microseconds(lambda _: invert(source), 8),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the rows here as JSON")
    out = parser.parse_args().out
    halves = ID_COUNTS[:3], ID_COUNTS[3:]
    rows = runner.run(
        [functools.partial(cases, *table, half) for table in TABLES for half in halves]
    )
    print(f"Kernel time in µs on an {timing.card()}\n")
    print(markdown(rows, ("bits", "hidden", "ids")))
    if out:
        out.write_text(json.dumps({"card": timing.card(), "rows": rows}))


if __name__ == "__main__":
    main()
