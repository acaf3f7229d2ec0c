"""Lowers and compiles JAX functions for NVIDIA GPUs on a machine that has none."""

import contextlib
import dataclasses
import functools
import importlib.util
import multiprocessing
import os
import pathlib
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor

import jax
import pytest
from jax.experimental import topologies

import jquant
import pallas_kernels

# Opt-in shared memory per block, in KiB, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 107: 227, 120: 99}
_ALLOW_MOSAIC = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]


@dataclasses.dataclass
class Kernel:
    ptx: str
    ptxas_log: str
    resources: str

    @property
    def shared_bytes(self):
        """What a launch asks for: the static memory and the dynamic."""
        static = sum(map(int, re.findall(r"(\d+) bytes smem", self.ptxas_log)))
        dynamic = int(re.search(r"(?i)(?:smem|shared)\D*(\d+)", self.resources)[1])
        return static + dynamic

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.ptxas_log)[1])

    @property
    def spill_bytes(self):
        counts = re.findall(r"(\d+) bytes spill", self.ptxas_log)
        assert counts, self.ptxas_log
        return sum(map(int, counts))

    @property
    def warnings(self):
        """Remarks that cost speed, such as C7510 to C7514: wgmmas were serialized."""
        return re.findall(r".*(?:warning|Performance|C75\d\d).*", self.ptxas_log)


def abstract_weight(n, k, bits=4, group_size=128, scale_dtype="bfloat16"):
    from_codes = functools.partial(
        jquant.QuantizedArray.from_codes, bits=bits, group_size=group_size
    )
    scales = jax.ShapeDtypeStruct((n, -(-k // (group_size or k))), scale_dtype)
    return jax.eval_shape(from_codes, jax.ShapeDtypeStruct((n, k), "uint8"), scales)


def check(kernels, shared_kib=227):
    """Asserts that there is one kernel, with nothing that costs speed or races; returns its PTX."""
    [kernel] = kernels
    assert kernel.spill_bytes == 0
    assert kernel.warnings == []
    assert kernel.shared_bytes <= shared_kib * 1024
    before, waits, _ = kernel.ptx.partition("griddepcontrol.wait")
    if waits:  # It starts early. ptxas may move a read-only load up, past the wait.
        assert not re.search(r"(ld|st)\.global|cp\.async", before)
        assert "ld.global.nc" not in kernel.ptx
    return kernel.ptx


def lower_for_cuda(f, *args):
    """The StableHLO text. Lowering runs Mosaic's layout inference and shared-memory check."""
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def count_kernels(f, *args):
    """How many Mosaic GPU calls stand in the CUDA lowering of `f`."""
    return len(re.findall(r"custom_call @mosaic_gpu", lower_for_cuda(f, *args)))


def compile_kernels(f, *args, capability=90, dump_to=None):
    """Compiles `f(*args)` to machine code and reports on each Mosaic GPU kernel in it.

    Mosaic compiles a kernel once per process, so each test must bring a kernel of its own.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(dump_to or scratch)
        work = functools.partial(_compile, _export(f, args, capability, folder), capability, folder)
        work() if capability == 90 else _process_for(capability).submit(work).result()
        dumps = (sorted(folder.glob(f"*.{suffix}")) for suffix in ("ptx", "ptxas", "resources.txt"))
        kernels = [Kernel(*(p.read_text() for p in paths)) for paths in zip(*dumps, strict=True)]
    assert kernels, "no Mosaic GPU kernel was compiled"
    return kernels


def launches(f, *args):
    """The kinds of the operations that XLA launches for `f(*args)` on a Hopper card."""
    with tempfile.TemporaryDirectory() as folder:
        text = _compile(_export(f, args, 90, folder), 90, folder)
    return re.findall(r" (fusion|custom-call|copy)\(", text[text.index("ENTRY") :])


def _export(f, args, capability, folder):
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.skip("compiling to machine code needs the cuda extra")
    leaves, tree = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(f(*tree.unflatten(leaves))))
    export = jax.export.export(flat, platforms=["cuda"], disabled_checks=_ALLOW_MOSAIC)
    with pallas_kernels.gpu_target(f"sm_{capability}"), _dumping_to(folder):
        return export(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves)).serialize()


@functools.cache
def _process_for(capability):
    """Mosaic compiles for one generation only in a process: the first that it meets."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _compile(serialized, capability, folder):
    exported = jax.export.deserialize(serialized)
    mesh = jax.sharding.Mesh([_device(capability)], "device")
    sharding = jax.sharding.NamedSharding(mesh, jax.P())
    args = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in exported.in_avals]
    with _dumping_to(folder):
        return jax.jit(exported.call).lower(*args).compile().as_text()


@contextlib.contextmanager
def _dumping_to(folder):
    importlib.import_module("jax.experimental.pallas.mosaic_gpu")  # It finds the CUDA tools.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOSAIC_GPU_DUMP_TO", str(folder))
        # With no device, JAX takes ptxas from PATH. Users get the one that pip installed.
        [tools] = importlib.util.find_spec("nvidia.cu13").submodule_search_locations
        patch.setenv("PATH", f"{tools}/bin", prepend=os.pathsep)
        yield


@functools.cache
def _device(capability):
    config = _describe(capability)
    return topologies.get_topology_desc("", "cuda", topology="1x1x1", target_config=config).devices[
        0
    ]


def _describe(capability):
    """XLA's GpuTargetConfigProto as text: an H100's figures, but for the generation."""
    shared = SHARED_KIB[capability] * 1024
    features = "feature_extension: ACCELERATED_FEATURES" if capability >= 90 else ""
    return f"""
    platform_name: "CUDA"  device_description_str: "sm_{capability}"
    dnn_version_info {{ major: 9 }}  runtime_version {{ major: 13 }}
    gpu_device_info {{
      cuda_compute_capability {{ major: {capability // 10} minor: {capability % 10} {features} }}
      core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
      threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
      registers_per_block_limit: 65536  registers_per_core_limit: 65536
      shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared}
      shared_memory_per_core: {shared + 1024}
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
      l2_cache_size: 52428800  memory_bandwidth: 3350000000000  device_memory_size: 80000000000
    }}"""
