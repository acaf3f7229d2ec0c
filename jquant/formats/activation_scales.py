"""Tensors that only serve to round activations or the KV cache, which jquant leaves unrounded.

None of them is folded into a weight, so the model is whole without them.
"""

import re

_SCALE = r"_((global_)?scale|zero_point)"
_OF_CACHE = re.compile(rf"\.(([qkv]|kv|prob|[kv]_proj\.output){_SCALE}|[kv]_proj\.[kv]_bias)$")
_OF_INPUTS = re.compile(rf"(^|\.|_proj_)(input|activation){_SCALE}$")


def is_kv_cache_scale(name: str) -> bool:
    """This covers the offsets that ModelOpt subtracts from keys and values before it rounds."""
    return bool(_OF_CACHE.search(name))


def is_input_scale(name: str) -> bool:
    return bool(_OF_INPUTS.search(name))


def is_activation_scale(name: str) -> bool:
    return is_input_scale(name) or is_kv_cache_scale(name)
