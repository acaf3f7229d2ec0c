"""The gated delta net, as a `Sublayer`: a mixer whose cache is a state of fixed size."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jquant.layers.forked_cache import ForkedCache, sure_count
from jquant.layers.linear import Compute, linears
from jquant.layers.module import Block, Module
from jquant.layers.norm import Norm
from jquant.layers.rope import Positions, Rope
from jquant.packed import meshes
from jquant.packed.weight import INPUTS
from pallas_kernels import (
    DELTA_RULE_CHUNK,
    DeltaNetRows,
    DeltaNetWeights,
    DeltaRuleTokens,
    decay_and_beta,
    delta_net_heads,
    delta_net_step,
    delta_rule,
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
        cache: Any,
        positions: Positions,
        compute: Compute,
    ) -> tuple[jax.Array, Any]:
        """`cache` is a `RecurrentCache`, or a `ForkedCache` of them."""
        is_forked = isinstance(cache, ForkedCache)
        cache = cache.latest if is_forked else cache
        offset, mask = positions.offset, positions.fitting(cache.max_length).mask
        mask = jnp.ones(x.shape[:2], bool) if mask is None else mask
        # With packed sequences, how many tokens of its own come before each.
        earlier = None if positions.first is None or offset is None else offset - positions.first
        if x.shape[1] == 1 and earlier is None:
            return self._one_token(block, x, cache, mask, compute)
        # The convolution must not see padding between tokens, so the padding is moved to the end.
        order = None if offset is None else jnp.argsort(~mask, axis=1, stable=True)
        x, mask, earlier = jax.tree.map(lambda a: _reorder(a, order), (x, mask, earlier))
        # Without the barrier, XLA would norm x in several passes.
        x = jax.lax.optimization_barrier(self.norm(block, jnp.where(mask[..., None], x, 0)))
        qkvz, a, b = _project(block, lambda layers: linears(x, layers, compute))
        weights, restart = _weights(block), None if earlier is None else mask & (earlier == 0)
        on_mesh = meshes.find_mesh(qkvz, cache.state) is not None
        implementation = "xla" if on_mesh else compute.implementation
        inputs = qkvz, cache.recent, weights.conv, cache.state.shape, earlier
        q, k, v = delta_net_heads(*inputs, implementation=implementation)
        decay, beta = (each * mask[..., None] for each in decay_and_beta(a, b, weights))
        counts = [mask.sum(axis=1, dtype=jnp.int32)]
        counts += [sure_count(counts[0])] if is_forked else []
        snapshot = counts[1] // DELTA_RULE_CHUNK if is_forked else None
        tokens = DeltaRuleTokens(q, k, v, decay, beta, restart, snapshot)
        y, *states = delta_rule(cache.state, tokens, implementation=implementation)
        caches = [
            RecurrentCache(state, _last_inputs(qkvz, cache.recent, count), cache.max_length)
            for state, count in zip(states, counts, strict=True)
        ]
        y = gated_norm(y, qkvz[..., self.channels :], weights.norm, self.norm.epsilon)
        y = y if order is None else _reorder(y, jnp.argsort(order, axis=1))
        return y, ForkedCache(*caches) if is_forked else caches[0]

    def _one_token(
        self, block: Block, x: jax.Array, cache: RecurrentCache, mask: jax.Array, compute: Compute
    ) -> tuple[jax.Array, RecurrentCache]:
        projected = _project(
            block, lambda layers: self.norm.then_linears(block, x, layers, compute)
        )
        qkvz, a, b = (each[:, 0] for each in projected)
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


def _project(block: Block, apply: Callable[[Any], list[jax.Array]]) -> tuple[jax.Array, ...]:
    """q, k, v and z in one array, then a, then b. `apply` gives the outputs of some layers."""
    qkvz = jnp.concatenate(apply(block.in_proj), axis=-1)
    return qkvz, *apply((block.in_proj_a, block.in_proj_b))


def _weights(block: Block) -> DeltaNetWeights:
    return DeltaNetWeights(block.conv1d[:, 0], block.A_log, block.dt_bias, block.output_norm)


def _last_inputs(qkvz: jax.Array, recent: jax.Array, count: jax.Array) -> jax.Array:
    """`recent` after each row's first `count` tokens of `qkvz`."""
    _, channels, reach = recent.shape
    last = count[:, None] + jnp.arange(reach)  # Counted from the start of `recent`.
    new = _reorder(qkvz, (last - reach).clip(0))[..., :channels]
    return jnp.where(last[..., None] < reach, _reorder(recent.mT, last), new).mT


def _reorder(x: jax.Array, order: jax.Array | None) -> jax.Array:
    """The tokens `order` ``[batch, count]`` of x ``[batch, time, ...]``; all of them for None."""
    if order is None:
        return x
    return jnp.take_along_axis(x, order.reshape(*order.shape, *[1] * (x.ndim - 2)), 1, mode="clip")
