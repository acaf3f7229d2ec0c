"""The dequant-GEMM for up to four rows of activations."""
