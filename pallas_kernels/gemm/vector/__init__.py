"""The dequant-GEMM for one row of activations."""
