"""The gated delta net, as a `Sublayer`: a mixer whose cache is a state of fixed size."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jquant.layers.linear import Compute
from jquant.layers.module import Block, Module
from jquant.layers.norm import Norm
from jquant.layers.rope import Positions, Rope
from jquant.packed import meshes
from jquant.packed.weight import INPUTS
from pallas_kernels import (
    DeltaNetRows,
    DeltaNetWeights,
    DeltaRuleTokens,
    delta_net_step,
    delta_rule,
    delta_rule_inputs,
    gated_norm,
    has_delta_net_kernel,
    warn_of_slow_path,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrentCache:
    """A `LayerCache`.

    Attributes:
        state: float32 ``[batch, value_heads, key_dim, value_dim]``.
        recent: ``[batch, channels, taps - 1]``: the convolution's last inputs.
    """

    state: jax.Array
    recent: jax.Array
    max_length: int = dataclasses.field(metadata={"static": True})

    def grow(self, max_length: int) -> "RecurrentCache":
        return dataclasses.replace(self, max_length=max_length)


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    """A causal convolution of `taps` tokens on q, k and v, the `delta_rule`, and a gated norm."""

    hidden_size: int
    norm: Norm
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int
    post_norm: Norm | None = None

    readers: ClassVar[tuple[str, ...]] = "in_proj_qkv", "in_proj_z"
    joined: ClassVar[str] = "in_proj"
    writer: ClassVar[str] = "out_proj"
    # As `Attention` has them.
    rope: ClassVar[Rope] = Rope(())
    window: ClassVar[None] = None
    cache_of: ClassVar[None] = None
    shares_cache: ClassVar[bool] = False

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def modules(self) -> list[Module]:
        hidden, heads = self.hidden_size, self.value_heads
        own = [
            Module("in_proj_qkv", (self.channels, hidden), "linear"),
            Module("in_proj_z", (heads * self.value_dim, hidden), "linear"),
            *(Module(f"in_proj_{name}", (heads, hidden), "dense_linear") for name in "ab"),
            Module("conv1d", (self.channels, 1, self.taps)),
            *(Module(n, (heads,), is_parameter=True, float32=True) for n in ("A_log", "dt_bias")),
            Module("norm", (self.value_dim,), alias="output_norm", float32=True),
            Module("out_proj", (hidden, heads * self.value_dim), "linear", INPUTS),
        ]
        return [self.norm.module(hidden), *(m._replace(path=f"linear_attn.{m.path}") for m in own)]

    def cache_shapes(self, batch: int, max_length: int, dtype: DTypeLike) -> RecurrentCache:
        shape: Any = jax.ShapeDtypeStruct
        state = shape((batch, self.value_heads, self.key_dim, self.value_dim), jnp.float32)
        return RecurrentCache(
            state, shape((batch, self.channels, self.taps - 1), dtype), max_length
        )

    def writer_input(
        self,
        block: Block,
        x: jax.Array,
        cache: RecurrentCache,
        positions: Positions,
        compute: Compute,
    ) -> tuple[jax.Array, RecurrentCache]:
        offset, mask = positions.offset, positions.fitting(cache.max_length).mask
        mask = jnp.ones(x.shape[:2], bool) if mask is None else mask
        # With packed sequences, how many tokens of its own come before each.
        earlier = None if positions.first is None or offset is None else offset - positions.first
        if x.shape[1] == 1 and earlier is None:
            return self._one_token(block, x, cache, mask, compute)
        # The convolution must not see padding between tokens, so the padding is moved to the end.
        order = None if offset is None else jnp.argsort(~mask, axis=1, stable=True)
        x, mask, earlier = jax.tree.map(lambda a: _reorder(a, order), (x, mask, earlier))
        qkvz, a, b = self._project(block, jnp.where(mask[..., None], x, 0), compute)
        (qkv, z), weights = jnp.split(qkvz, [self.channels], axis=-1), _weights(block)
        qkv, recent = _convolve(qkv, cache.recent, weights.conv, mask, earlier)
        q, k, v, decay, beta = delta_rule_inputs(qkv, a, b, weights, cache.state.shape)
        q, k, v = (each.astype(x.dtype) for each in (q, k, v))
        restart = None if earlier is None else mask & (earlier == 0)
        tokens = DeltaRuleTokens(q, k, v, decay * mask[..., None], beta * mask[..., None], restart)
        on_mesh = meshes.find_mesh(qkvz, cache.state) is not None
        implementation = "xla" if on_mesh else compute.implementation
        y, state = delta_rule(cache.state, tokens, implementation=implementation)
        y = gated_norm(y, z, weights.norm, self.norm.epsilon)
        y = y if order is None else _reorder(y, jnp.argsort(order, axis=1))
        return y, RecurrentCache(state, recent, cache.max_length)

    def _one_token(
        self, block: Block, x: jax.Array, cache: RecurrentCache, mask: jax.Array, compute: Compute
    ) -> tuple[jax.Array, RecurrentCache]:
        qkvz, a, b = (each[:, 0] for each in self._project(block, x, compute))
        rows = DeltaNetRows(qkvz, a, b, cache.state, cache.recent, mask[:, 0])
        weights, implementation = _weights(block), compute.implementation
        if implementation != "xla" and meshes.find_mesh(qkvz, cache.state) is not None:
            warn_of_slow_path("delta_net_step", "the kernel does not run on a mesh")
            implementation = "xla"
        elif implementation == "mosaic_gpu" and not has_delta_net_kernel(rows, weights):
            implementation = None  # The products can still use theirs, so warn and go on.
        y, state, recent = delta_net_step(
            rows, weights, epsilon=self.norm.epsilon, implementation=implementation
        )
        return y[:, None], RecurrentCache(state, recent, cache.max_length)

    def _project(self, block: Block, x: jax.Array, compute: Compute) -> tuple[jax.Array, ...]:
        """q, k, v and z in one array, then a, then b."""
        parts = self.norm.then_linears(block, x, block.in_proj, compute)
        a, b = self.norm.then_linears(block, x, (block.in_proj_a, block.in_proj_b), compute)
        return jnp.concatenate(parts, axis=-1), a, b


def _weights(block: Block) -> DeltaNetWeights:
    return DeltaNetWeights(block.conv1d[:, 0], block.A_log, block.dt_bias, block.output_norm)


def _convolve(
    x: jax.Array, recent: jax.Array, weight: jax.Array, mask: jax.Array, earlier: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The float32 outputs for x ``[batch, time, channels]``, and its last inputs but padding.

    `weight` is ``[channels, taps]``, and its last tap is for the token itself.
    """
    time, reach = x.shape[1], recent.shape[2]
    inputs = jnp.concatenate([recent.mT, x], axis=1)
    y = jnp.zeros(x.shape, jnp.float32)
    for tap in range(reach + 1):
        # This is a slice of `inputs`, which XLA would then write to memory.
        shift = reach - tap
        shifted = _pad_time(x, shift, -shift) + _pad_time(recent.mT[:, tap:], 0, time - shift)
        term = shifted.astype(jnp.float32) * weight[:, tap].astype(jnp.float32)
        y += term if earlier is None else jnp.where(earlier[..., None] >= shift, term, 0)
    return y, _reorder(inputs, mask.sum(axis=1, keepdims=True) + jnp.arange(reach)).mT


def _pad_time(x: jax.Array, before: int, after: int) -> jax.Array:
    """A negative count removes tokens."""
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (before, after, 0), (0, 0, 0)])


def _reorder(x: jax.Array, order: jax.Array | None) -> jax.Array:
    """The tokens `order` ``[batch, count]`` of x ``[batch, time, ...]``; all of them for None."""
    if order is None:
        return x
    return jnp.take_along_axis(x, order.reshape(*order.shape, *[1] * (x.ndim - 2)), 1, mode="clip")
