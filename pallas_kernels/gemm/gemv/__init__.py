"""The GEMM kernel for up to four rows of activations, on every card since Ampere."""
