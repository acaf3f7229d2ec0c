import gc
import importlib.metadata
import importlib.util
import os
import pathlib

import hypothesis
import pytest

# Several test workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # For the tests of meshes.
# Nearly all of the tests' time goes into compiling small programs for the CPU. So LLVM neither
# optimizes them nor splits them among threads; XLA's own passes still run. A GPU's programs are
# compiled as they are for users.
if os.environ.get("JAX_PLATFORMS") == "cpu" or importlib.util.find_spec("jax_plugins") is None:
    QUICK = "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_optimization_level=0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # The last with these emitters.
        QUICK += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", QUICK)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=12, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--lower-only", metavar="FOLDER", help="lower the gpu tests' kernels")


def pytest_configure(config):
    if config.getoption("lower_only"):
        config.pluginmanager.import_plugin("tests.support.lower_only")


def pytest_collection_modifyitems(items):
    for item in items:  # A kernel that hangs ends its worker, and the others go on.
        if item.get_closest_marker("gpu") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(280))


@pytest.fixture(scope="session", autouse=True)
def repack_cache_away_from_the_users(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets")))
        yield


@pytest.fixture(scope="module", autouse=True)
def room_for_more_programs():
    """Linux gives a process 65530 memory mappings, and each compiled CPU kernel keeps a few."""
    import jax

    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35000:
        jax.clear_caches()
        gc.collect()


def pytest_runtest_setup(item):
    from pallas_kernels import target

    on_gpu = item.get_closest_marker("gpu")
    if (on_gpu or item.get_closest_marker("kernel")) and not target.jax_has_kernels():
        pytest.skip("the kernels need jax 0.11.2 or later")
    if item.config.getoption("lower_only"):
        return
    if on_gpu and (target.local_gpu() is None or target.compute_capability() != target.HOPPER):
        pytest.skip("needs a Hopper GPU")
