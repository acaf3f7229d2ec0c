"""The grouped GEMM: each group of consecutive rows times its own weight of a stack."""
