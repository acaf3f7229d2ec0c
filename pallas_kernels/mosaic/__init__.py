"""What kernels share at and below the Pallas level. Its modules need jax 0.11.2 or later."""
