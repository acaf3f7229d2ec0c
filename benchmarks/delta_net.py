"""Times a delta net's decoding step and its delta rule for a prompt, on a GPU, in Qwen3.5's shapes.

python -m benchmarks.delta_net [--out FILE.json]
"""

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks import runner, timing
from benchmarks.tables import markdown
from pallas_kernels import DeltaNetRows, delta_rule, gpu_target
from tests.support.delta_net import check_rule, check_step, random_step, random_tokens, step

KEY_HEADS, VALUE_HEADS, BATCHES, PROMPT = 16, (32, 48), (1, 64), 2048
# The implementation and the target.
CONTENDERS = {
    "kernel": ("mosaic_gpu", "sm_90"),
    "kernel, no clusters": ("mosaic_gpu", "sm_80"),
    "jnp path": ("xla", "sm_90"),
}


def case(who: str, heads: int, batch: int) -> runner.Case:
    (implementation, target), labels = (
        CONTENDERS[who],
        _labels(who, heads, f"a step, batch {batch}"),
    )
    on_host = random_step([True] * batch, KEY_HEADS, heads, "bfloat16")
    rows, weights = jax.device_put(on_host)
    caches, rows = (
        timing.rotation((rows.state, rows.recent)),
        rows._replace(state=None, recent=None),
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def run(state: jax.Array, recent: jax.Array, rows: DeltaNetRows, weights: Any) -> Any:
        rows = rows._replace(state=state, recent=recent)
        return step(rows, weights, implementation=implementation)

    def call(i: int) -> Any:
        with gpu_target(target):
            results = run(*caches[i % len(caches)], rows, weights)
        caches[i % len(caches)] = results[1:]
        return results

    measure = functools.partial(timing.kernel_microseconds, call, max(len(caches), 16))
    return runner.Case(labels, lambda: check_step(call(0), *on_host), measure)


def prompt_case(who: str, heads: int) -> runner.Case:
    on_host = random_tokens(1, PROMPT, (KEY_HEADS, heads), "bfloat16")
    copies, implementation = timing.rotation(jax.device_put(on_host)), CONTENDERS[who][0]

    def call(i: int) -> Any:
        return delta_rule(*copies[i % len(copies)], implementation=implementation)

    def check() -> None:
        """The first value head alone: the recurrence is slow."""
        (y, last), (state, tokens) = call(0), on_host
        first = jax.tree.map(lambda x: x[:, :, :1], tokens)
        check_rule((y[:, :, :1], last[:, :1]), state[:, :1], first)

    measure = functools.partial(timing.kernel_microseconds, call, len(copies))
    return runner.Case(_labels(who, heads, f"{PROMPT} tokens"), check, measure)


def _labels(who: str, heads: int, work: str) -> runner.Row:
    return {"who": who, "heads": heads, "work": work}


def cases(heads: int) -> Iterator[runner.Case]:
    yield from (case(who, heads, batch) for batch in BATCHES for who in CONTENDERS)
    yield from (prompt_case(who, heads) for who in ("kernel", "jnp path"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the rows here as JSON")
    out = parser.parse_args().out
    rows = runner.run([functools.partial(cases, heads) for heads in VALUE_HEADS])
    print(f"Kernel time in µs on an {timing.card()}\n\n{markdown(rows, ('heads', 'work'))}")
    if out:
        out.write_text(json.dumps({"card": timing.card(), "rows": rows}))


if __name__ == "__main__":
    main()
