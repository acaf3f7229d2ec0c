"""Pallas GPU kernels for quantized language models: plain arrays in, plain arrays out.

The names in `__all__` are public. The rest are what jquant uses, and may change.
"""

from pallas_kernels.attention.api import decode_attention, has_attention_kernel
from pallas_kernels.attention.head_ops import NO_NORMS, HeadNorms, apply_gate, rotate
from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.attention.reference import hide_unseen, softmax, write_cache
from pallas_kernels.blockwise import map_blocks
from pallas_kernels.checks import (
    AnyArray,
    as_array,
    check_bits,
    check_dtype,
    check_floats,
    check_integers,
    check_shape,
    is_integer,
    is_number,
    is_traced,
)
from pallas_kernels.delta_net.api import (
    delta_net_heads,
    delta_net_step,
    delta_rule,
    has_delta_net_kernel,
)
from pallas_kernels.delta_net.chunks import CHUNK as DELTA_RULE_CHUNK
from pallas_kernels.delta_net.chunks import Tokens as DeltaRuleTokens
from pallas_kernels.delta_net.reference import DeltaNetWeights, decay_and_beta, gated_norm
from pallas_kernels.delta_net.reference import Rows as DeltaNetRows
from pallas_kernels.dense_product import weight_dtype
from pallas_kernels.dispatch import (
    Implementation,
    KernelUnavailableError,
    check_implementation,
    with_derivative_of,
)
from pallas_kernels.gather.api import dequant_gather, packed_gather
from pallas_kernels.gather.ids import as_ids, resolve_ids
from pallas_kernels.gather.reference import tiled_rows as reference_gather
from pallas_kernels.gemm.activations import Activations, check_activations, suits_fp8
from pallas_kernels.gemm.api import packed_gemm, reorder_inputs
from pallas_kernels.gemm.config import FEW_ROWS
from pallas_kernels.gemm.dense import dense_gemv, dense_products, suits_dense_gemv
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.gating import (
    Activation,
    ClampedSwiGLU,
    activate,
    check_activation,
    gated_unit,
)
from pallas_kernels.gptq.api import gptq_gemm
from pallas_kernels.grouped_gemm.api import (
    indexed_gemm,
    ragged_gemm,
    sort_choices,
    sum_choices,
    takes_grouped_kernel,
)
from pallas_kernels.grouped_gemm.heuristics import suits_gemv
from pallas_kernels.grouped_gemm.row_tiles import RowTiles, expert_of_each, group_ends
from pallas_kernels.grouped_gemm.xla import bias_of_each, weighted_sum
from pallas_kernels.layout.bits import pack_fields, unpack_fields
from pallas_kernels.layout.encodings import (
    BITS,
    E8M0,
    ENCODINGS,
    INTEGER,
    NF4_LEVELS,
    SCALE_BLOCKS,
    SCALE_DTYPES,
    Encoding,
)
from pallas_kernels.layout.tiles import (
    LAYOUT_VERSION,
    NEWEST_LAYOUT_VERSION,
    SHARED_SCALE_ROWS,
    TILE_K,
    TILE_N,
    Layout,
    dequantize,
    pack,
    unpack,
)
from pallas_kernels.lora.api import lora_bias, reference_lora_bias
from pallas_kernels.norm import rms_norm, with_offset
from pallas_kernels.notices import SlowPathWarning, UntestedJaxWarning, warn_of_slow_path
from pallas_kernels.notices import give as give_warnings
from pallas_kernels.notices import recording as recording_warnings
from pallas_kernels.packed_prompts.api import has_packed_attention_kernel, packed_attention
from pallas_kernels.post_norm.api import add_normed_row, suits_post_norm_kernel
from pallas_kernels.post_norm.reference import PostNorm, add_normed
from pallas_kernels.router.api import choose_experts, has_router_kernel, has_top_k_kernel, route
from pallas_kernels.router.reference import Routed, route_by, top_experts
from pallas_kernels.sampling.api import sample_logits, top_p_sampling
from pallas_kernels.sampling.arguments import as_keys, check_seed, check_setting, seed_words
from pallas_kernels.shard_mapping import call_unvarying, open_axes, split_rows
from pallas_kernels.sizes import cdiv, nbytes, next_power_of_2, pad_to_multiple
from pallas_kernels.target import (
    SINCE_AMPERE,
    compute_capability,
    constant_weights,
    gpu_target,
    has_constant_weights,
    has_gpu,
    interpret,
    interpreting,
    load_runtime,
    multiprocessors,
)

__all__ = [
    "Implementation",
    "KernelUnavailableError",
    "SlowPathWarning",
    "UntestedJaxWarning",
    "constant_weights",
    "decode_attention",
    "dequant_gather",
    "gptq_gemm",
    "gpu_target",
    "interpret",
    "top_p_sampling",
]
