"""Operands for the fused ops around a product, and their result in float64 NumPy."""

import numpy as np

from tests.support.experts import CLAMPED, exact_activation
from tests.support.weights import random_activations

EPSILON = 1e-2  # Large enough that leaving it out shows.


def random_steps(names, leading, k, n, dtype):
    """The options of `jquant.matmul` that `names` lists, separated by spaces.

    "gated" is SiLU; "gated=gelu" and "gated=clamped" are the other activations.
    "offset" adds one to the norm's weight.
    """
    gated = "gated" in names
    options = {
        "norm": random_activations(k, dtype=dtype, seed=2),
        "bias": random_activations(n, dtype=dtype, seed=3),
        "gated": gated,
        "residual": random_activations(*leading, n // 2 if gated else n, dtype=dtype, seed=4),
    }
    others = {"gated=gelu": {"gated": "gelu"}, "gated=clamped": {"gated": CLAMPED}}
    others["offset"] = {"norm_offset": 1.0}
    steps = {"epsilon": EPSILON}
    for name in names.split():
        steps |= others.get(name) or {name: options[name]}
    return steps


def exact(
    x,
    weight,
    rows=slice(None),
    *,
    epsilon,
    norm=None,
    norm_offset=0,
    bias=None,
    gated=False,
    residual=None,
):
    """The result for the weight ``weight[rows]``."""
    x = np.asarray(x).astype("f8")
    if norm is not None:
        x = (
            (norm.astype("f8") + norm_offset)
            * x
            / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + epsilon)
        )
    y = (x @ weight.T)[..., rows] + (0 if bias is None else bias.astype("f8"))
    if gated:
        y = exact_activation(gated, *np.split(y, 2, axis=-1))
    return y + (0 if residual is None else residual.astype("f8"))


# The norm's result is rounded, and so may the product be; a gate multiplies two such values.
TOLERANCE = {"float32": 4e-6, "float16": 1e-3, "bfloat16": 8e-3}
