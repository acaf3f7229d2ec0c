"""The GEMM kernel for Hopper."""
