"""The time that GPTQ takes for one block of Llama-3.1-8B's shape, with random weights.

python -m benchmarks.calibrate [--samples 128] [--window 2048] [--shrink 1] [--out FILE]

It times `jquant.quantize_model` with its defaults, from token ids to packed weights. The first
run compiles; a model's other blocks take as long as the second.
"""

import argparse
import json
import math
import pathlib
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from benchmarks.generate import device_name
from jquant.models.families import read_spec


def random_model(shrink: int) -> jquant.LanguageModel:
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": 4096 // shrink,
        "intermediate_size": 14336 // shrink,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 32768 // shrink,  # The embedding is only read.
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "torch_dtype": "bfloat16",
    }
    shapes = {name: row.shape for name, row in read_spec(config).tensors().items()}
    del shapes["lm_head.weight"]

    @jax.jit
    def draw(key: jax.Array) -> dict[str, jax.Array]:
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        parts = jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1])
        return {
            name: (0.02 * part.reshape(shape) + (len(shape) == 1)).astype(jnp.bfloat16)
            for (name, shape), part in zip(shapes.items(), parts, strict=True)
        }

    return jquant.LanguageModel.from_pretrained(jquant.Checkpoint(draw(jax.random.key(0)), config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--shrink", type=int, default=1, help="divides the layers' widths")
    parser.add_argument("--out", type=pathlib.Path, help="a JSON file for the results")
    args = parser.parse_args()

    model = jax.block_until_ready(random_model(args.shrink))
    ids = np.random.default_rng(0).integers(
        model.config.vocab_size, size=(args.samples, args.window)
    )
    results: dict[str, Any] = {
        "device": device_name(),
        "jax": jax.__version__,
        "dtype": str(model.dtype),
        "hidden_size": model.config.hidden_size,
        "intermediate_size": model.config.intermediate_size,
        "tokens": list(ids.shape),
    }
    for run in "first", "second":
        reports: list[Any] = []
        start = time.perf_counter()
        jax.block_until_ready(jquant.quantize_model(model, ids, on_block=reports.append))
        results[f"{run}_seconds"] = round(time.perf_counter() - start, 2)
        results["layer_errors"] = reports[0].layer_errors
        results["output_error"] = reports[0].output_error
        results["peak_bytes"] = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        print(f"{run} run: {results[f'{run}_seconds']} s on {results['device']}", flush=True)
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            args.out.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
