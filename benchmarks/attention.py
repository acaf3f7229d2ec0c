"""Times decode attention on a GPU: Hopper's kernel, the portable one, and the jnp path.

python -m benchmarks.attention [--out FILE.json]

Each runs on contiguous rows and on shuffled pages. The portable kernel is forced, so Hopper runs
both; any other card leaves Hopper's out.
"""

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from benchmarks import runner, timing
from benchmarks.tables import markdown
from pallas_kernels import PAGE_SIZE, compute_capability

# (heads, kv_heads, head_dim, rope's pairs, the optional arrays)
MODELS = {
    "Llama 8B": (32, 8, 128, 64, ""),
    "Qwen3 8B": (32, 8, 128, 64, "query_norm key_norm"),
    "gpt-oss": (64, 8, 64, 32, "sinks"),
    "Qwen3.5": (16, 2, 256, 32, "query_norm key_norm gate"),
    "Gemma 4, full": (16, 2, 512, 256, "query_norm key_norm value_norm"),
    "Phi-3": (32, 32, 96, 48, ""),
}
SIZES = ((1, 4096), (32, 1024))  # (batch, slots). Every row is full but for the new token.
# (target, implementation).
CONTENDERS: dict[str, tuple[str, Any]] = {
    "sm90": ("sm_90", "mosaic_gpu"),
    "sm80": ("sm_80", "mosaic_gpu"),
    "jnp": ("sm_80", "xla"),
}


def cases(model: str, batch: int, slots: int) -> Iterator[runner.Case]:
    (heads, kv_heads, head_dim, pairs, names), rng = MODELS[model], np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32).astype(jnp.bfloat16)

    qkv, lengths = normal(batch, heads + 2 * kv_heads, head_dim), np.full(batch, slots - 1, "i4")
    angles = rng.uniform(0, 2 * np.pi, (batch, pairs)).astype(np.float32)
    shapes = {"sinks": (heads,), "gate": (batch, heads, head_dim)}
    token = {name: normal(*shapes.get(name, (head_dim,))) for name in names.split()}
    token |= {"qkv": qkv, "lengths": lengths, "cos": np.cos(angles), "sin": np.sin(angles)}
    table = rng.permutation(batch * slots // PAGE_SIZE).astype(np.int32).reshape(batch, -1)
    pools = normal(2, table.size, kv_heads, PAGE_SIZE, head_dim)
    rows = pools[:, table].swapaxes(2, 3).reshape(2, batch, kv_heads, slots, head_dim)
    want = jquant.decode_attention(keys=rows[0], values=rows[1], **token, implementation="xla")[0]

    contenders = CONTENDERS if compute_capability() == 90 else ("sm80", "jnp")
    for kind, cache, pages in ("rows", rows, None), ("pages", pools, table):
        caches = timing.rotation(jax.device_put(tuple(cache)))
        arrays = jax.device_put(token | {"pages": pages})
        for who in contenders:
            labels = {"who": who, "model": model, "batch": batch, "slots": slots, "cache": kind}
            yield case(labels, arrays, caches, np.asarray(want, np.float32))


def case(labels: runner.Row, arrays: Any, caches: list[Any], want: np.ndarray) -> runner.Case:
    """Each call updates one of `caches` in place."""
    card, implementation = CONTENDERS[labels["who"]]

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(arrays: Any, keys: jax.Array, values: jax.Array) -> Any:
        with jquant.gpu_target(card):
            return jquant.decode_attention(
                keys=keys, values=values, **arrays, implementation=implementation
            )

    def call(i: int) -> jax.Array:
        out, *caches[i % len(caches)] = step(arrays, *caches[i % len(caches)])
        return out

    def check() -> float:
        error = np.linalg.norm(np.asarray(call(0), np.float32) - want) / np.linalg.norm(want)
        return runner.require(float(error), 2**-6)

    calls = timing.calls_for(len(caches), 0)
    return runner.Case(labels, check, lambda: timing.kernel_microseconds(call, calls))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the rows here as JSON")
    out = parser.parse_args().out
    rows = runner.run([functools.partial(cases, name, *size) for name in MODELS for size in SIZES])
    print(f"Kernel time in µs on an {timing.card()}\n")
    print(markdown(rows, ("model", "batch", "slots", "cache")))
    if out:
        out.write_text(json.dumps({"card": timing.card(), "rows": rows}))


if __name__ == "__main__":
    main()
