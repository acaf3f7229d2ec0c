"""The GEMM benchmark's cases in PyTorch: other people's kernels, and the floor.

Every peer gets a symmetric 4-bit weight in groups of 128, which is its cheapest case, and its own
default choice of schedule.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks import timing
from benchmarks.runner import Case, require

GROUP, ZERO = 128, 8
UINT4B8 = 4 << 8 | ZERO << 17 | 1 << 50  # Marlin's and Machete's id for "4 bits, bias 8".

# The tensors to rotate, and a function of x and those.
Prepared = tuple[Sequence[Tensor], Callable[..., Tensor]]


@dataclasses.dataclass
class Weight:
    """GPTQ's layout: `qweight` int32 [K / 8, N] and `scales` [K / 128, N]."""

    k: int
    n: int
    qweight: Tensor
    scales: Tensor

    @staticmethod
    def random(k: int, n: int, dtype: torch.dtype) -> "Weight":
        words = torch.randint(256, (k // 8, 4 * n), dtype=torch.uint8, device="cuda")
        scales = 0.002 + 0.004 * torch.rand(k // GROUP, n, device="cuda")
        return Weight(k, n, words.view(torch.int32), scales.to(dtype))

    def codes(self) -> Tensor:
        nibbles = [(self.qweight >> shift & 15).to(torch.uint8) for shift in range(0, 32, 4)]
        return torch.stack(nibbles, dim=1).flatten(0, 1)

    def dense(self, columns: Tensor | slice, dtype: torch.dtype) -> Tensor:
        steps = self.codes()[:, columns].to(dtype).unflatten(0, (-1, GROUP)) - ZERO
        return (steps * self.scales[:, None, columns].to(dtype)).flatten(0, 1)

    def error(self, x: Tensor, y: Tensor) -> float:
        rows, columns = (
            torch.linspace(0, size - 1, min(size, most), device="cuda").long()
            for size, most in ((len(x), 16), (self.n, 251))
        )
        want = x[rows].double() @ self.dense(columns, torch.float64)
        return float((y[rows][:, columns].double() - want).norm() / want.norm())


def cublas(w: Weight, _: Sequence[int]) -> Prepared:
    return [w.dense(slice(None), torch.bfloat16).T.contiguous()], torch.nn.functional.linear


def torch_int4(w: Weight, _: Sequence[int]) -> Prepared:
    codes = w.codes()
    pairs = (codes[0::2] << 4 | codes[1::2]).T.contiguous()
    constants = torch.stack([w.scales, torch.zeros_like(w.scales)], dim=-1)
    tensors = torch._convert_weight_to_int4pack(pairs, 8), constants
    return tensors, lambda x, packed, constants: torch._weight_int4pack_mm(
        x, packed, GROUP, constants
    )


def humming(w: Weight, row_counts: Sequence[int]) -> Prepared:
    from humming.forward import humming_forward
    from humming.layer import HummingLayer

    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
    settings["checkpoint_format"] = "gptq_v2"
    layer = HummingLayer(w.n, w.k, weight_config=settings, torch_dtype=w.scales.dtype).to("cuda")
    zeros = torch.full((w.k // GROUP, w.n // 2), ZERO * 0x11, dtype=torch.uint8).view(torch.int32)
    layer.load_from_tensors({"qweight": w.qweight, "scales": w.scales, "qzeros": zeros})
    layer.transform()
    config = layer.humming_config
    table = humming_schedules(config, row_counts)
    multiply = functools.partial(humming_forward, config, locks=layer.locks, tuning_config=table)
    return (layer.weight.data, layer.weight_scale.data), multiply


def humming_schedules(config: object, row_counts: Sequence[int]) -> str:
    """Its own choice for each M. With no table, it would compile a kernel for every range of M."""
    from humming.tune import get_heuristics_config

    ranges = zip((0, *row_counts), row_counts, strict=False)
    return json.dumps([[low, m, get_heuristics_config(config, shape_m=m)] for low, m in ranges])


def gemlite(w: Weight, _: Sequence[int]) -> Prepared:
    """In float16, with the configurations that it ships; an unlisted shape borrows a wide one's."""
    from gemlite import DType, GemLiteLinear, core

    if core.selected_tag is None:  # It has none for an H200, whose processor is an H100's.
        GemLiteLinear.load_config(str(Path(core.__file__).with_name("configs") / "h100.json"))
    for table in core.GEMLITE_TRITON_CONFIG_CACHE.values():
        for key, config in list(table.items()):
            table.setdefault(key.replace(", 28672, 4096, ", f", {w.n}, {w.k}, "), config)
    layer = GemLiteLinear(4, GROUP, w.k, w.n, DType.FP16, DType.FP16)
    layer.pack(w.codes().T.contiguous(), w.scales.T.contiguous(), ZERO)

    def multiply(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        # Its table tunes M = 64 for the split-K kernel, which its dispatch would pass over.
        kind = core.GEMLITE_MATMUL_TYPES_MAPPING["GEMM_SPLITK"] if len(x) == 64 else -1
        tensors = [packed, scales, *layer.get_tensor_args()[2:]]
        return core.forward_functional(x, None, tensors, layer.get_meta_args(), kind)

    return (layer.W_q.data, layer.scales.data), multiply


def marlin(w: Weight, _: Sequence[int]) -> Prepared:
    torch.ops.load_library(str(Path(os.environ["PEERS_LIB"], "marlin_bf16.so")))
    ops, locks = (
        torch.ops.gptqmodel_marlin_bf16,
        torch.zeros(1024, dtype=torch.int32, device="cuda"),
    )

    def multiply(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        operands = x, None, packed, None, scales, None, None, None, None, locks
        return ops.gptq_marlin_gemm_bf16(
            *operands, UINT4B8, len(x), w.n, w.k, use_atomic_add=False, use_fp32_reduce=True
        )

    packed = ops.gptq_marlin_repack(w.qweight, locks[:0], w.k, w.n, 4)
    return (packed, w.scales.view(-1, 8, 8).transpose(1, 2).reshape(-1, w.n)), multiply


def machete(w: Weight, _: Sequence[int]) -> Prepared:
    torch.ops.load_library(str(Path(os.environ["PEERS_LIB"], "machete_bf16.so")))
    ops, dtype = torch.ops.gptqmodel_machete, w.scales.dtype

    def multiply(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        return ops.machete_mm(x, packed, UINT4B8, group_scales=scales, group_size=GROUP)

    return (
        ops.machete_prepack_B(w.qweight.T.contiguous().T, dtype, UINT4B8, dtype),
        w.scales,
    ), multiply


PEERS = {
    "cuBLAS": cublas,
    "PyTorch int4": torch_int4,
    "Humming": humming,
    "GemLite": gemlite,
    "Marlin": marlin,
    "Machete": machete,
}


def cases(who: str, shapes: Sequence[tuple[int, int]], row_counts: Sequence[int]) -> Iterator[Case]:
    def case(weight: Weight, copies: list, multiply: Callable[..., Tensor], m: int) -> Case:
        x = torch.randn(m, weight.k, device="cuda").to(weight.scales.dtype)

        def call(i: int) -> Tensor:
            return multiply(x, *copies[i % len(copies)])

        calls = timing.calls_for(len(copies), 2 * m * weight.k * weight.n)
        return Case(
            {"who": who, "K": weight.k, "N": weight.n, "M": m},
            lambda: require(weight.error(x, call(0)), 1e-2),
            lambda: microseconds(call, calls),
        )

    for k, n in shapes:
        weight = Weight.random(k, n, torch.float16 if who == "GemLite" else torch.bfloat16)
        tensors, multiply = PEERS[who](weight, row_counts)
        copies = rotation(tensors)
        yield from (case(weight, copies, multiply, m) for m in row_counts)
        torch.cuda.empty_cache()


@triton.jit
def _sum_words(source, out, size, block: tl.constexpr):
    index = tl.program_id(0) * block + tl.arange(0, block)
    words = tl.load(source + index, index < size, 0, eviction_policy="evict_first")
    tl.store(out + tl.program_id(0), tl.sum(words))


def read_cases(shapes: Sequence[tuple[int, int]]) -> Iterator[Case]:
    """A kernel that only reads a symmetric weight's bytes, at the best of three block sizes."""

    def case(k: int, n: int) -> Case:
        size = (k * n // 2 + 2 * k * n // GROUP) // 4
        copies = rotation([torch.randint(9, (size,), dtype=torch.int32, device="cuda")])
        out = torch.zeros(1 << 16, dtype=torch.int32, device="cuda")
        plans = (16384, 8), (4096, 8), (2048, 4)

        def read(block: int, warps: int, i: int) -> Tensor:
            grid = (triton.cdiv(size, block),)
            _sum_words[grid](*copies[i % len(copies)], out, size, block, num_warps=warps)
            return out

        def check() -> float:
            sums = [read(*plan, 0).sum() for plan in plans]
            return require(max(abs(int(total - copies[0][0].sum())) for total in sums), 0)

        def best() -> float:
            calls = timing.calls_for(len(copies), 0)
            return min(microseconds(functools.partial(read, *plan), calls) for plan in plans)

        return Case({"who": "read", "K": k, "N": n, "M": 0}, check, best)

    return (case(k, n) for k, n in shapes)


def rotation(tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    count = timing.copies_for(sum(tensor.nbytes for tensor in tensors))
    return [tensors, *([tensor.clone() for tensor in tensors] for _ in range(count - 1))]


def microseconds(call: Callable[[int], Tensor], calls: int) -> float:
    return timing.kernel_microseconds(call, calls, wait=torch.cuda.synchronize)
