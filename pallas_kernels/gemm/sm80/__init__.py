"""The GEMM kernel for every other card since Ampere."""
