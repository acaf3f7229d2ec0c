"""Calls of kernels, as shapes and settings, which any version of JAX can lower for CUDA.

``python -m tests.support.kernel_calls FOLDER`` lowers those that ``--lower-only=FOLDER`` recorded.
"""

import dataclasses
import importlib
import multiprocessing
import operator
import pathlib
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

from pallas_kernels import target
from tests.support import sign_magnitude

# Taken before `lower_only` replaces them.
KERNELS = {
    (path, name): getattr(importlib.import_module(f"pallas_kernels.{path}"), name)
    for path, name in [
        ("attention.kernel", "decode_attention"),
        ("delta_net.chunk_kernels", "by_chunks"),
        ("delta_net.convolution", "heads"),
        ("delta_net.kernel", "step"),
        ("gather.kernel", "stored_rows"),
        ("gather.kernel", "tiled_rows"),
        ("gemm.gemv.dense", "gemv"),
        ("gemm.gemv.indexed", "gemm"),
        ("gemm.gemv.kernel", "gemm"),
        ("gemm.gemv.ordered", "gemm"),
        ("gemm.gemv.resident", "gemm"),
        ("gemm.group_search", "tile_table"),
        ("gemm.reorder", "reorder"),
        ("gemm.sm80.kernel", "gemm"),
        ("gemm.sm90.kernel", "gemm"),
        ("gemm.sm90.norm_rows", "norm_rows"),
        ("gptq.kernel", "gemm"),
        ("grouped_gemm.sort", "sort_choices"),
        ("grouped_gemm.token_sums", "sum_choices"),
        ("router.kernel", "route"),
        ("router.top_k", "top_experts"),
        ("lora.kernel", "lora_bias"),
        ("packed_prompts.kernel", "attend"),
        ("post_norm.kernel", "add_normed"),
        ("sampling.kernel", "sample_rows"),
    ]
}


@dataclasses.dataclass(frozen=True)
class Array:
    shape: tuple
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Call:
    kernel: tuple
    args: tuple
    options: dict
    capability: int
    x64: bool

    @classmethod
    def of(cls, kernel, args, options):
        def describe(leaf):
            is_array = isinstance(leaf, jax.Array | np.ndarray)
            return Array(leaf.shape, leaf.dtype) if is_array else leaf

        # Only the sampler looks at the target itself. The others are handed a configuration.
        capability = target.compute_capability() if "sampling" in kernel[0] else target.HOPPER
        args, options = jax.tree.map(describe, (args, options))
        return cls(kernel, args, options, capability, jax.config.jax_enable_x64)

    def trace(self):
        leaves, tree = jax.tree.flatten((self.args, self.options))
        arrays = {
            i: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            for i, leaf in enumerate(leaves)
            if isinstance(leaf, Array)
        }

        def call(arrays):
            args, options = tree.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(leaves))
            return KERNELS[self.kernel](*args, **options)

        with target.gpu_target(f"sm_{self.capability}"), jax.enable_x64(self.x64):
            return jax.jit(call).trace(arrays)

    def lower(self):
        with jax.enable_x64(self.x64):
            return self.trace().lower(lowering_platforms=("cuda",))


def lower_file(path):
    sign_magnitude.register(operator.setitem)
    call = pickle.loads(path.read_bytes())
    try:
        call.lower()
    except Exception as error:
        return f"{call}: {error!r}"


if __name__ == "__main__":
    paths = sorted(pathlib.Path(sys.argv[1]).glob("*.call"))
    work = importlib.import_module(__spec__.name).lower_file  # The classes that the files name.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        failures = list(filter(None, pool.map(work, paths)))
    print(*failures, f"jax {jax.__version__}: {len(failures)} of {len(paths)} failed.", sep="\n")
    sys.exit(bool(failures) or not paths)
