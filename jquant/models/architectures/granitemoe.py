"""Granite 3 with experts in place of the MLP."""

from jquant.models.architectures import granite, llama, mixtral
from jquant.models.config import Config
from jquant.models.naming import Naming
from jquant.models.spec import BlockSpec, ModelSpec

CLASS = "GraniteMoeForCausalLM"
DEFAULTS = granite.DEFAULTS | {"num_experts": 8, "num_experts_per_tok": 2}
_NAMING = Naming(
    renamed=(
        (".router.weight", ".router.layer.weight"),
        (".experts.gate_up_proj", ".input_linear.weight"),
        (".experts.down_proj", ".output_linear.weight"),
    ),
    experts="stacked",
)


def spec(config: Config) -> ModelSpec:
    paths = {"path": "block_sparse_moe.experts", "router": "block_sparse_moe.router"}
    experts = mixtral.experts(config, "intermediate_size", **paths)
    block = BlockSpec(llama.attention(config), None, experts=experts)
    return granite.model(config, block, naming=_NAMING)
