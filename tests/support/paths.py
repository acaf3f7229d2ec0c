import pytest

# Runs a test on the jnp path of whatever device is here, and on the kernel where there is one.
both_paths = pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("mosaic_gpu", marks=pytest.mark.gpu)]
)
