"""The shapes that the GEMM is timed on, as (K, N), and the numbers of rows M."""

SHAPES = ((2048, 2048), (4096, 4096), (14336, 4096), (4096, 28672), (8192, 57344))
LARGE_SHAPES = SHAPES[2:]
FEW_ROWS, SOME_ROWS, MANY_ROWS = (1, 8, 16), (64, 128), (512, 4096)
ROWS = (*FEW_ROWS, *SOME_ROWS, *MANY_ROWS)

# A cliff would stand just past a round number, where one more row needs another block or kernel.
SWEPT_SHAPES = ((4096, 4096), (4096, 28672))
SWEPT_ROWS = (5, 9, 13, 17, 25, 33, 49, 65, 81, 97, 129, 161, 193, 257, 321, 385, 449, 513, 600)


def _layers(hidden: int, attention: int, key_value: int, mlp: int) -> tuple[tuple[int, int], ...]:
    return (
        (hidden, attention),
        (hidden, key_value),
        (attention, hidden),
        (hidden, mlp),
        (mlp, hidden),
    )


LAYERS = {
    "SmolLM2-135M": _layers(576, 576, 192, 1536),
    "Qwen2.5-0.5B": _layers(896, 896, 128, 4864),
    "TinyLlama-1.1B": _layers(2048, 2048, 256, 5632),
    "Qwen3-4B": _layers(2560, 4096, 1024, 9728),
    "Qwen2.5-7B": _layers(3584, 3584, 512, 18944),
}
LAYER_ROWS = (1, 16, 128)
