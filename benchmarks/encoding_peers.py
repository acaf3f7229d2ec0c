"""The peers in the benchmark of encodings: Humming's kernels, and PyTorch's FP8 product.

Each rounds normally distributed weights in its own way. Results are checked against the weights
before that rounding, so the check shows only that the right product was computed.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from benchmarks import gemm_peers, timing
from benchmarks.runner import Case, require

_E4M3 = "float8e4m3"
HUMMING_WEIGHTS = {  # By encoding, with the bits that a code takes.
    "int": (4, {"dtype": "uint4"}),
    "fp8": (8, {"dtype": _E4M3, "group_size_n": 128}),
    "nvfp4": (4, {"dtype": "float4e2m1", "scale_dtype": _E4M3, "scale_2_type": "tensor"}),
    "mxfp4": (4, {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"}),
}
_HUMMING_FP8_INPUTS = {"int": {"dtype": _E4M3}, "fp8": {"dtype": _E4M3, "group_size": 128}}

Products = list[Callable[[Tensor], Tensor]]  # Functions of x, each with its own copy of a weight.


def humming(
    encoding: str, group_size: int, activations: str | None, w: Tensor, row_counts: Sequence[int]
) -> Products:
    """With FP8 activations, a product includes their rounding."""
    from humming.layer import HummingLayer

    bits, settings = HUMMING_WEIGHTS[encoding]
    layers = []
    for _ in range(timing.copies_for(w.numel() * bits // 8)):
        inputs = dict(_HUMMING_FP8_INPUTS[encoding]) if activations else None
        weights = settings | {"group_size": group_size}
        layers.append(HummingLayer(*w.shape, weights, inputs, torch_dtype=w.dtype).to(w.device))
        layers[-1].load_from_unquantized(w)
        layers[-1].transform()
    table = gemm_peers.humming_schedules(layers[0].humming_config, row_counts)
    return [functools.partial(layer, tuning_config=table) for layer in layers]


def scaled_mm(w: Tensor, _: Sequence[int]) -> Products:
    """It has one scale for each row. Each x is rounded once, which is not timed."""

    @functools.cache
    def rounded(matrix: Tensor) -> tuple[Tensor, Tensor]:
        scales = matrix.abs().amax(1, keepdim=True).float() / 448
        return (matrix / scales).to(torch.float8_e4m3fn), scales

    def product(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
        x_codes, x_scales = rounded(x)
        return torch._scaled_mm(x_codes, codes.T, x_scales, scales.T, out_dtype=x.dtype)

    return [functools.partial(product, *copy) for copy in gemm_peers.rotation(rounded(w))]


def cases(
    who: str,
    prepare: Callable[[Tensor, Sequence[int]], Products],
    shapes: Sequence[tuple[int, int]],
    row_counts: Sequence[int],
) -> Iterator[Case]:
    def case(w: Tensor, products: Products, m: int) -> Case:
        (n, k), some = w.shape, slice(None, None, max(m // 16, 1))
        x = torch.randn(m, k, device=w.device, dtype=w.dtype)
        want = (x[some] @ w.T).float()

        def call(i: int) -> Tensor:
            return products[i % len(products)](x)

        calls = timing.calls_for(len(products), 2 * m * k * n)
        return Case(
            {"who": who, "K": k, "N": n, "M": m},
            lambda: require(float((call(0)[some] - want).norm() / want.norm()), 0.2),
            lambda: gemm_peers.microseconds(call, calls),
        )

    for k, n in shapes:
        w = torch.randn(n, k, device="cuda", dtype=torch.bfloat16) * k**-0.5
        products = prepare(w, row_counts)
        yield from (case(w, products, m) for m in row_counts)
        torch.cuda.empty_cache()
