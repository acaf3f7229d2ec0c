"""The start of a 4-bit GPTQ model of Qwen3-30B-A3B's shape: loading, host memory and compiling.

    python -m benchmarks.load_experts [--layers N]

The checkpoint is generated, with tensors for each expert, and takes 17 GB of disk. Linux only.
"""

import argparse
import functools
import json
import os
import pathlib
import tempfile
import time
import timeit

import jax
import numpy as np
import safetensors.numpy

import jquant
from benchmarks import load, timing
from benchmarks.decode import in_new_process
from benchmarks.decode_family_models import FamilyShape
from jquant.models.families import read_spec


def generate(folder: pathlib.Path, config: dict) -> None:
    """A file for each layer, and one for the rest. Weights of one shape are all the same."""
    rng, files, weights = np.random.default_rng(0), {}, {}
    for name, module in read_spec(config).tensors().items():
        path, shape = name.removesuffix(".weight"), module.shape
        tensors = files.setdefault(path.split(".")[2] if ".layers." in path else "rest", {})
        if module.role != "linear":
            tensors[name] = load.halves(rng, *shape)
            continue
        if shape not in weights:
            weights[shape] = load.gptq_tensors(rng, *shape[-2:])
        parent, _, last = path.rpartition(".")
        paths = [f"{parent}.{e}.{last}" for e in range(shape[0])] if len(shape) == 3 else [path]
        tensors |= {f"{p}.{part}": array for p in paths for part, array in weights[shape].items()}
    index = {name: f"{file}.safetensors" for file, tensors in files.items() for name in tensors}
    for file, tensors in files.items():
        safetensors.numpy.save_file(tensors, folder / f"{file}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    settings = {"quant_method": "gptq", **load.SETTINGS}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def measure(folder: pathlib.Path) -> str:
    card, before, start = timing.card(), load.peak_bytes(), time.perf_counter()
    model = jax.block_until_ready(jquant.LanguageModel.from_pretrained(folder, dtype="bfloat16"))
    seconds, grew = time.perf_counter() - start, load.peak_bytes() - before
    run = functools.partial(model.generate, list(range(512)), max_new_tokens=9, top_p=0.9, stop=[])
    first, second = timeit.repeat(functools.partial(run, prefix_cache=False), number=1, repeat=2)
    return (
        f"{model.nbytes / 1e9:.1f} GB onto {card} in {seconds:.1f} s, with jax {jax.__version__}. "
        f"The host's peak memory grew by {grew / model.nbytes:.2f} times that. "
        f"The first call took {first - second:.1f} s longer than the second."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="by default, all 48")
    config = FamilyShape("Qwen3-30B-A3B", parser.parse_args().layers).config
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
        os.environ["HF_ASSETS_CACHE"] = cache
        generate(pathlib.Path(root), config)
        print(in_new_process(measure, pathlib.Path(root)))


if __name__ == "__main__":
    main()
