"""The two products of an expert layer in PyTorch: Humming's kernels, and dense `_grouped_mm`.

Each peer has its default schedules, and gets its tables of rows for nothing. Humming rounds the
weights itself, so the check only shows that the right product was computed.
"""

import functools
import json
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks import gemm_peers, runner
from benchmarks.encoding_peers import HUMMING_WEIGHTS
from benchmarks.encodings import VARIANTS
from benchmarks.expert_layers import LAYERS, ROUTINGS, TOKENS, routings

Product = Callable[[Tensor, Tensor], Callable[[], Tensor]]  # From rows and ids, a call.


def humming(weight: Tensor, variant: str, mode: str) -> Product:
    from humming.layer import HummingLayer
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    (experts, n, k), (encoding, group_size, _) = weight.shape, VARIANTS[variant]
    scheme = HUMMING_WEIGHTS[encoding][1] | {"group_size": group_size}
    layer = HummingLayer(n, k, scheme, None, 128, 128, experts, torch_dtype=weight.dtype).to("cuda")
    layer.load_from_unquantized(weight)
    layer.transform()

    def bind(x: Tensor, ids: Tensor) -> Callable[[], Tensor]:
        config = get_heuristics_config(layer.humming_config, shape_m=ids.numel(), gemm_type=mode)
        _, offsets, *tiles = generate_moe_tensors(ids, experts, mode, config["block_shape"][0])
        rows = {"expert_layout": offsets}
        if mode == "indexed":
            rows = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tiles, strict=True))
            rows["top_k"] = ids.numel() // len(x)
        settings = {
            "compute_config": {"gemm_type": mode},
            "tuning_config": [[0, ids.numel(), config]],
        }
        return functools.partial(
            layer, x, **rows, **{n: json.dumps(v) for n, v in settings.items()}
        )

    return bind


def grouped_mm(weight: Tensor, _: str) -> Product:
    weight = weight.mT.contiguous()

    def bind(x: Tensor, ids: Tensor) -> Callable[[], Tensor]:
        ends = ids.flatten().bincount(minlength=len(weight)).cumsum(0).int()
        return functools.partial(torch._grouped_mm, x, weight, ends)

    return bind


PEERS = {
    "Humming indexed": functools.partial(humming, mode="indexed"),
    "Humming grouped": functools.partial(humming, mode="grouped_contiguous"),
    "_grouped_mm": grouped_mm,
}


def cases(who: str, name: str) -> Iterator[runner.Case]:
    layer, is_indexed = LAYERS[name], who.endswith("indexed")

    def normal(*shape: int) -> Tensor:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)

    first = PEERS[who](normal(layer.experts, 2 * layer.width, layer.hidden), layer.variant)
    down = normal(layer.experts, layer.hidden, layer.width)
    last, some_rows = PEERS[who](down, layer.variant), down[:, :256].float()
    del down
    torch.cuda.empty_cache()

    def case(tokens: int, routing: str) -> runner.Case:
        ids = [torch.from_numpy(one).cuda() for one in routings(layer, tokens, routing)]
        rows = tokens * layer.chosen
        x, inner = normal(tokens if is_indexed else rows, layer.hidden), normal(rows, layer.width)
        calls = [(first(x, one), last(inner, one)) for one in ids]

        def call(i: int) -> Tensor:
            return [product() for product in calls[i]][-1]

        def check() -> float:
            want = some_rows[ids[0][0, 0] if is_indexed else ids[0].min()] @ inner[0].float()
            return runner.require(float((call(0)[0, :256] - want).norm() / want.norm()), 0.2)

        labels = {"who": who, "layer": name, "tokens": tokens, "routing": routing}
        return runner.Case(labels, check, lambda: gemm_peers.microseconds(call, len(ids)))

    return (case(tokens, routing) for tokens in TOKENS for routing in ROUTINGS)
