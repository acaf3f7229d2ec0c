import contextlib

import jax

from tests.support.compiling import quick_compiles  # noqa: F401

# Too late if another test module has started JAX: test_processes.py then runs this folder afresh.
with contextlib.suppress(RuntimeError):
    jax.config.update("jax_num_cpu_devices", 8)
