"""`ragged_dot` and `moe`: products with a stack of experts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jquant.ops import routing
from jquant.ops.api import Quantized, check_operand, is_quantized
from jquant.ops.expert_meshes import DenseSplit
from jquant.ops.grouped import Stack
from jquant.packed import meshes, sharding
from pallas_kernels import (
    Activation,
    ClampedSwiGLU,
    Implementation,
    activate,
    as_array,
    check_activation,
    check_floats,
    check_implementation,
    check_integers,
    check_shape,
    is_traced,
)

__all__ = ["Activation", "ClampedSwiGLU", "activate", "moe", "ragged_dot"]

AnyStack = Quantized | ArrayLike


def ragged_dot(
    x: ArrayLike,
    w: Quantized,
    group_sizes: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot` for a quantized stack. Call it as ``ragged_dot(x, stack.mT, sizes)``.

    Args:
        x: Activations ``[rows, in]``, sorted by expert.
        w: The transpose ``[experts, in, out]`` of a quantized stack.
        group_sizes: Integers ``[experts]``: how many consecutive rows each expert takes. Sizes that
            are negative or exceed the rows raise an error. If they are traced, a negative size
            counts as 0, and the groups are cut off at the last row.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[rows, out]`` in the dtype of ``x``, summed in float32. Rows past the last group are 0.
        Gradients reach ``x``.
    """
    if not is_quantized(w):
        raise TypeError(
            f"ragged_dot needs a QuantizedArray as w; got {type(w).__name__}. Make one with "
            "jquant.quantize, or use jax.lax.ragged_dot."
        )
    stack = _check_stack("w", w, transposed=True)
    experts, k, _ = stack.shape
    x = _check_rows(x, k, "w.mT", stack)
    sizes = _as_integers("group_sizes", group_sizes, len(x))
    check_shape("group_sizes", sizes, (experts,), "one for each expert")
    if not is_traced(sizes) and (total := np.asarray(sizes).sum()) > len(x):
        raise ValueError(f"group_sizes add up to {total}, but x has only {len(x)} rows.")
    return routing.ragged_dot(x, stack, sizes, check_implementation(implementation))


def moe(
    x: ArrayLike,
    gate_up: AnyStack | tuple[AnyStack, AnyStack],
    down: AnyStack,
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    *,
    activation: Activation = "silu",
    gate_up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    batch_invariant: bool = False,
    down_spec: PartitionSpec | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """A mixture of experts: each token's weighted sum of the gated MLPs that it chose.

    Expert ``e`` computes ``(activation(x @ gate[e].T) * (x @ up[e].T)) @ down[e].T``. Each stack
    may be quantized or dense. Only the experts in use are read.

    Args:
        x: Activations ``[tokens, hidden]``.
        gate_up: ``[experts, 2 * width, hidden]``, gates first; or a pair ``(gate, up)``.
        down: ``[experts, hidden, width]``.
        expert_ids: Integers ``[tokens, chosen]``. An id outside ``0..experts - 1`` raises an error.
            If it is traced, it adds nothing.
        expert_weights: ``[tokens, chosen]``, used as they are.
        activation: ``"silu"``, ``"gelu"`` (the tanh form) or a `ClampedSwiGLU`.
        gate_up_bias: ``[experts, 2 * width]``, gates first.
        down_bias: ``[experts, hidden]``, added before the expert's weight is applied.
        batch_invariant: Give a token the same bits in a batch of any size. Without it, that holds
            among batches of one size.
        down_spec: How `down` is split, for dense stacks on a mesh's automatic axes, which do not
            show under `jit`: ``P("model")`` by expert, or ``P(None, None, "model")`` by width.
        implementation: For the quantized stacks: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[tokens, hidden]`` in the dtype of ``x``, summed in float32 in the order of `expert_ids`.
        Gradients reach all but the ids and the quantized stacks.
    """
    last = _check_stack("down", down)
    experts, hidden, width = last.shape
    named: dict[str, Any] = {"gate_up": gate_up}
    if isinstance(gate_up, tuple | list):
        if len(gate_up) != 2:
            raise ValueError(
                f"gate_up must be a stack or a pair of them; got {len(gate_up)} items."
            )
        named = dict(zip(("gate", "up"), gate_up, strict=True))
    first = tuple(_check_stack(name, stack) for name, stack in named.items())
    wanted = experts, 2 * width // len(first), hidden
    for name, stack in zip(named, first, strict=True):
        if stack.shape != wanted:
            raise ValueError(
                f"{name} must be {list(wanted)}, since down is {list(last.shape)}, which is "
                f"[experts, hidden, width]; got {list(stack.shape)}."
            )
    x = _check_rows(x, hidden, "down", last)
    ids = _as_integers("expert_ids", expert_ids, experts - 1)
    if ids.ndim != 2 or len(ids) != len(x):
        raise ValueError(
            f"expert_ids must be [{len(x)}, chosen] (a row for each token); got {list(ids.shape)}."
        )
    weights = check_operand(
        "expert_weights", _as_floats("expert_weights", expert_weights), ids.shape, "as expert_ids"
    )
    biases = (
        check_operand("gate_up_bias", gate_up_bias, (experts, 2 * width), "experts, 2 * width"),
        check_operand("down_bias", down_bias, (experts, hidden), "experts, hidden"),
    )
    if not isinstance(down_spec, PartitionSpec | None):
        raise TypeError(f"down_spec must be a PartitionSpec; got {type(down_spec).__name__}.")
    options = routing.Options(
        check_activation(activation),
        bool(batch_invariant),
        check_implementation(implementation),
        DenseSplit.of([*first, last], down_spec),
    )
    return routing.moe(x, [*first, last], biases, ids, weights, options)


def _check_stack(name: str, w: Any, transposed: bool = False) -> Stack:
    stack = sharding.as_placed(w.packed.check_intact()) if is_quantized(w) else _as_floats(name, w)
    if stack.ndim != 3 or 0 in stack.shape:
        raise ValueError(
            f"{name} must be a stack with one matrix for each expert, not empty; "
            f"got {list(stack.shape)}."
        )
    if is_quantized(w) and w.packed.transposed != transposed:
        raise ValueError(
            f"{name} is {list(stack.shape)}, which is [experts, out, in] as in PyTorch, and is "
            "multiplied along its inputs: write ragged_dot(x, w.mT, group_sizes)."
            if transposed
            else f"moe takes stacks [experts, out, in]: pass {name}, not {name}.mT."
        )
    return stack


def _check_rows(x: Any, features: int, name: str, stack: Stack) -> jax.Array:
    x = _as_floats("x", x)
    if x.ndim != 2 or x.shape[1] != features:
        raise ValueError(
            f"x is {list(x.shape)}, but {name} is {list(stack.shape)}: "
            f"x must be a matrix with {features} features in each row."
        )
    if jax.export.is_symbolic_dim(x.shape[0]):
        raise ValueError(f"x is {list(x.shape)}, but a product with a stack needs a fixed size.")
    return x


def _as_floats(name: str, value: Any) -> jax.Array:
    if is_quantized(value):
        raise TypeError(f"{name} must be dense. Pass {name}.dequantize().")
    array = meshes.without_stale_mesh(jnp.asarray(value))
    check_floats(name, array)
    return array


def _as_integers(name: str, value: Any, largest: int) -> Any:
    """`value` as int32. Unless it is traced, it is checked to lie in ``0..largest``."""
    array = jnp.asarray(value) if any(map(is_traced, jax.tree.leaves(value))) else as_array(value)
    if array.size:
        check_integers(name, array, largest)
    if is_traced(array) and not np.can_cast(array.dtype, np.int32):  # No value may wrap around.
        array = jnp.clip(array, -1 if array.dtype.kind == "i" else 0, 2**31 - 1)
    return meshes.without_stale_mesh(array).astype(np.int32)
