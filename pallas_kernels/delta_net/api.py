"""The delta net's public functions: checks, and the choice of implementation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap

from pallas_kernels import checks, notices
from pallas_kernels.delta_net import chunks, plan, reference
from pallas_kernels.delta_net.reference import DeltaNetWeights, Results, Rows
from pallas_kernels.dispatch import Implementation, dispatch, with_derivative_of
from pallas_kernels.shard_mapping import call_unvarying


@functools.partial(jax.jit, static_argnames=("epsilon", "implementation"))
def delta_net_step(
    rows: Rows,
    weights: DeltaNetWeights,
    *,
    epsilon: float,
    implementation: Implementation | None = None,
) -> Results:
    """One token for each row of a gated delta net. `reference` gives the formulas.

    Args:
        rows: Each row's token, state and recent inputs. Donate the last two to the enclosing
            `jax.jit` to update them in place.
        weights: Those of the convolution, the decay and the norm.
        epsilon: The norm's.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        The output ``[batch, value_heads * value_dim]``, computed in float32 and rounded once to the
        dtype of `qkvz`; then the state and the recent inputs after the token.
    """
    _check(rows, weights)
    on_xla = functools.partial(reference.step, epsilon=epsilon)

    def on_kernel(rows: Rows, weights: DeltaNetWeights) -> Results:
        from pallas_kernels.delta_net import kernel

        run = functools.partial(kernel.step, epsilon=epsilon, clustered=plan.is_clustered(rows))
        return call_unvarying(run, rows, weights)

    @custom_vmap
    def batchable(rows: Rows, weights: DeltaNetWeights) -> Results:
        reason = plan.why_unsupported(rows, weights)
        paths = on_xla, on_xla if rows.state.shape[0] == 0 else on_kernel
        return dispatch("delta_net_step", implementation, *paths, reason)(rows, weights)

    @batchable.def_vmap
    def _(size: int, is_mapped: list[Any], rows: Rows, weights: DeltaNetWeights) -> tuple[Any, Any]:
        """The mapped axis becomes more rows of one call; or a loop, if the weights have it too."""

        def stack(mapped: bool, x: jax.Array) -> jax.Array:
            return x if mapped else lax.broadcast(x, (size,))

        rows = jax.tree.map(stack, is_mapped[0], rows)
        if any(is_mapped[1]):
            weights = jax.tree.map(stack, is_mapped[1], weights)
            return lax.map(lambda each: batchable(*each), (rows, weights)), (True,) * 3
        results = batchable(Rows(*(lax.collapse(x, 0, 2) for x in rows)), weights)
        return tuple(y.reshape(*rows.mask.shape, *y.shape[1:]) for y in results), (True,) * 3

    return with_derivative_of(on_xla, batchable)(rows, weights)


def has_delta_net_kernel(rows: Rows, weights: DeltaNetWeights) -> bool:
    """Whether there is a kernel for arrays of these shapes and dtypes."""
    return plan.why_unsupported(rows, weights) is None


@functools.partial(jax.jit, static_argnames=("state_shape", "implementation"))
def delta_net_heads(
    qkvz: jax.Array,
    recent: jax.Array,
    conv: jax.Array,
    state_shape: tuple[int, ...],
    earlier: jax.Array | None = None,
    *,
    implementation: Implementation | None = None,
) -> list[jax.Array]:
    """q, k and v for `delta_rule`, from `qkvz` ``[batch, time, ...]`` and rounded to its dtype.

    The arrays are as in `Rows`, and `earlier` as in `reference.convolve`. Here ``"mosaic_gpu"``
    allows the kernel, but does not demand it.
    """

    def on_xla(qkvz: jax.Array, recent: jax.Array, conv: jax.Array) -> list[jax.Array]:
        convolved = reference.convolve(qkvz[..., : len(conv)], recent, conv, earlier)
        return [x.astype(qkvz.dtype) for x in reference.to_heads(convolved, state_shape)]

    def on_kernel(*arrays: jax.Array) -> list[jax.Array]:
        from pallas_kernels.delta_net import convolution

        key_heads = reference.count_key_heads(len(conv), state_shape)
        return call_unvarying(functools.partial(convolution.heads, key_heads=key_heads), *arrays)

    suits = earlier is None and plan.suits_convolution(qkvz, conv, state_shape)
    if implementation == "xla" or not suits:
        return on_xla(qkvz, recent, conv)
    return _dispatch("delta_net_heads", None, on_xla, on_kernel)(qkvz, recent, conv)


@functools.partial(jax.jit, static_argnames="implementation")
def delta_rule(
    state: jax.Array, tokens: chunks.Tokens, *, implementation: Implementation | None = None
) -> tuple[jax.Array, ...]:
    """The outputs of many tokens, like their v, and the state after them. See `chunks`.

    Here ``"mosaic_gpu"`` allows the kernels, but does not demand them.
    """

    def on_kernel(state: jax.Array, tokens: chunks.Tokens) -> tuple[jax.Array, ...]:
        from pallas_kernels.delta_net import chunk_kernels

        return call_unvarying(chunk_kernels.by_chunks, state, tokens)

    if implementation == "xla" or 0 in tokens.v.shape:
        return chunks.by_chunks(state, tokens)
    if reason := plan.why_no_chunk_kernels(state, tokens):
        notices.warn_of_slow_path("A delta net's prompt", reason)
        return chunks.by_chunks(state, tokens)
    return _dispatch("delta_rule", implementation, chunks.by_chunks, on_kernel)(state, tokens)


def _dispatch(
    name: str, implementation: Implementation | None, on_xla: Any, on_kernel: Any
) -> Callable[..., Any]:
    """As `dispatch`. Under `vmap` it loops, and a derivative takes the jnp path."""
    run = sequential_vmap(dispatch(name, implementation, on_xla, on_kernel))
    return with_derivative_of(on_xla, run)


def _check(rows: Rows, weights: DeltaNetWeights) -> None:
    qkvz, a, b, state, recent, mask = rows
    if state.ndim != 4 or weights.conv.ndim != 2 or 0 in (*state.shape[1:], *weights.conv.shape):
        raise ValueError(
            "state must be [batch, value_heads, key_dim, value_dim] and conv [channels, taps], "
            f"where only batch may be 0; got {list(state.shape)} and {list(weights.conv.shape)}."
        )
    (batch, heads, key_dim, value_dim), (channels, taps) = state.shape, weights.conv.shape
    key_heads, values = reference.count_key_heads(channels, state.shape), heads * value_dim
    if key_heads < 1 or heads % key_heads or channels != 2 * key_heads * key_dim + values:
        raise ValueError(
            f"For state {list(state.shape)}, conv must have 2 * key_heads * {key_dim} + {values} "
            f"channels, where key_heads divides {heads}; got {channels}."
        )
    for name, array, shape, meaning in (
        ("qkvz", qkvz, (batch, channels + values), "[batch, channels + value_heads * value_dim]"),
        ("a", a, (batch, heads), "[batch, value_heads]"),
        ("b", b, (batch, heads), "[batch, value_heads]"),
        ("recent", recent, (batch, channels, taps - 1), "[batch, channels, taps - 1]"),
        ("a_log", weights.a_log, (heads,), "[value_heads]"),
        ("dt_bias", weights.dt_bias, (heads,), "[value_heads]"),
        ("norm", weights.norm, (value_dim,), "[value_dim]"),
    ):
        checks.check_shape(name, array, shape, meaning)
        checks.check_floats(name, array)
    checks.check_shape("mask", mask, (batch,), "one for each row")
    checks.check_dtype("mask", mask, ("bool",))
    checks.check_dtype("state", state, ("float32",))
    checks.check_dtype("recent", recent, (qkvz.dtype.name,))
