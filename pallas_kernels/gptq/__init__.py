"""The dequant-GEMM on GPTQ's stored layout, with no repacking."""
