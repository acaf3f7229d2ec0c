"""Keeps gradients and optimizers away from the quantized weights in a pytree."""

from typing import Any

import jax
import numpy as np

from jquant.array import QuantizedArray


def partition(tree: Any) -> tuple[Any, Any]:
    """Two trees like `tree`: one with None for each quantized weight, and one with only those."""
    return (
        jax.tree.map(lambda x: None if is_quantized(x) else x, tree, is_leaf=is_quantized),
        jax.tree.map(lambda x: x if is_quantized(x) else None, tree, is_leaf=is_quantized),
    )


def combine(dense: Any, quantized: Any) -> Any:
    """The inverse of `partition`."""
    return jax.tree.map(
        lambda a, b: b if a is None else a, dense, quantized, is_leaf=lambda x: x is None
    )


def freeze(optimizer: Any) -> Any:
    """An optax optimizer that keeps no state for quantized weights, and never changes them.

    It takes the gradients of ``jax.grad(loss, allow_int=True)`` over the whole tree.
    """
    import optax

    inner = optax.with_extra_args_support(optimizer)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        dense, quantized = partition(grads)
        updates, state = inner.update(dense, state, partition(params)[0], **extra)
        # A floating-point zero would round the packed words as it was added to them.
        return combine(updates, jax.tree.map(lambda _: np.uint8(0), quantized)), state

    return optax.GradientTransformationExtraArgs(
        lambda params: inner.init(partition(params)[0]), update
    )


def is_quantized(node: Any) -> bool:
    """By its type, since a Flax variable has all the attributes of the weight that it holds."""
    return isinstance(node, QuantizedArray)
