"""Lowers and compiles JAX functions for NVIDIA GPUs on a machine that has none."""

import dataclasses
import importlib.util
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

import pallas_kernels

# Opt-in shared memory per block, in KiB, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@dataclasses.dataclass
class Kernel:
    ptx: str
    ptxas_log: str
    resources: str

    @property
    def shared_bytes(self):
        return int(re.search(r"(?i)(?:smem|shared)\D*(\d+)", self.resources)[1])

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
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.skip("compiling to machine code needs the cuda extra")
    topology = topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=_describe(capability)
    )
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(dump_to or scratch)
        with (
            mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=str(folder)),
            pallas_kernels.gpu_target(f"sm_{capability}"),
        ):
            jax.jit(f).lower(*args).compile()
        kernels = [
            Kernel(*(ptx.with_suffix(s).read_text() for s in (".ptx", ".ptxas", ".resources.txt")))
            for ptx in sorted(folder.glob("*.ptx"))
        ]
    assert kernels, "no Mosaic GPU kernel was compiled"
    return kernels


def _describe(capability):
    """XLA's GpuTargetConfigProto as text: an H100's figures, but for the generation."""
    shared = SHARED_KIB[capability] * 1024
    return f"""
    platform_name: "CUDA"  device_description_str: "sm_{capability}"
    dnn_version_info {{ major: 9 }}  runtime_version {{ major: 13 }}
    gpu_device_info {{
      cuda_compute_capability {{ major: {capability // 10} minor: {capability % 10} }}
      core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
      threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
      registers_per_block_limit: 65536  registers_per_core_limit: 65536
      shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared}
      shared_memory_per_core: {shared + 1024}
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
      l2_cache_size: 52428800  memory_bandwidth: 3350000000000  device_memory_size: 80000000000
    }}"""
