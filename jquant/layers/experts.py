"""A mixture of experts: a router chooses a few gated MLPs for each token."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jquant.layers.linear import Compute, Linear, linear
from jquant.layers.module import Block, Module
from jquant.layers.norm import Norm
from jquant.ops.experts import Activation, moe
from jquant.ops.fusion import with_rules_of
from jquant.packed.weight import INPUTS, OUTPUTS
from pallas_kernels import (
    Fusion,
    Routed,
    choose_experts,
    has_router_kernel,
    has_top_k_kernel,
    route,
    route_by,
    top_experts,
)


@dataclasses.dataclass(frozen=True)
class Experts:
    """`count` gated MLPs of `width` units, of which each token takes the `chosen` likeliest.

    Attributes:
        normalize: Whether the chosen experts' probabilities are divided by their sum.
        bias: Whether the router and the experts have biases.
        path, router: Of the experts and of the router in a block.
        router_scales: Whether the router has a norm of its own and a factor for each expert.
    """

    hidden_size: int
    norm: Norm
    width: int
    count: int
    chosen: int
    normalize: bool = True
    bias: bool = False
    activation: Activation = "silu"
    post_norm: Norm | None = None
    path: str = "mlp.experts"
    router: str = "mlp.gate"
    router_scales: bool = False

    # As for a `Sublayer`, but each is a stack.
    readers: ClassVar[tuple[str, ...]] = "experts_gate_proj", "experts_up_proj"
    joined: ClassVar[str] = "experts_gate_up_proj"
    writer: ClassVar[str] = "experts_down_proj"

    def modules(self) -> list[Module]:
        def stack(alias: str, shape: tuple[int, int], split: int) -> Module:
            path = f"{self.path}.{alias.removeprefix('experts_')}"
            return Module(path, (self.count, *shape), "linear", split, self.bias, True, alias)

        hidden, shape = self.hidden_size, (self.width, self.hidden_size)
        modules = [
            self.norm.module(hidden),
            Module(
                self.router, (self.count, hidden), "dense_linear", bias=self.bias, alias="router"
            ),
            *(stack(name, shape, OUTPUTS) for name in self.readers),
            stack(self.writer, shape[::-1], INPUTS),
        ]
        if self.router_scales:
            modules += [
                Module("router.scale", (hidden,), is_parameter=True, alias="router_norm"),
                Module("router.per_expert_scale", (self.count,), is_parameter=True),
            ]
        return modules

    def route(self, block: Block, x: jax.Array, compute: Compute) -> Routed:
        """For x ``[tokens, hidden]``: the experts' input, and each token's experts."""
        if not self.router_scales:
            return self._choose(x, self.norm.weight(block), block.router, compute)
        factor = block.router_norm.astype(jnp.float32) * self.hidden_size**-0.5
        _, ids, weights = self._choose(x, factor, block.router, compute)
        return Routed(self.norm(block, x), ids, weights * block.per_expert_scale[ids])

    def _choose(self, x: jax.Array, factor: jax.Array, router: Linear, compute: Compute) -> Routed:
        offset = 0.0 if self.router_scales else self.norm.offset
        norm = Fusion(factor, epsilon=self.norm.epsilon, norm_offset=offset)

        def plain(x: jax.Array, norm: Fusion, router: Linear) -> Routed:
            logits = functools.partial(
                linear, layer=router, compute=Compute(compute.implementation)
            )
            return route_by(logits, functools.partial(self._top, compute), x, norm)

        def fused(x: jax.Array, norm: Fusion, router: Any) -> Routed:
            fusion = dataclasses.replace(norm, bias=router.bias)
            return route(x, router.weight, fusion, self.chosen, self.normalize)

        weight: Any = router.weight
        may_fuse = isinstance(weight, jax.Array) and compute.may_fuse(x, weight)
        if may_fuse and has_router_kernel(x, weight, self.chosen):
            return with_rules_of(plain, fused, x, norm, router)
        return plain(x, norm, router)

    def _top(self, compute: Compute, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        plain, fast = (
            functools.partial(choose, chosen=self.chosen, normalize=self.normalize)
            for choose in (top_experts, choose_experts)
        )
        if compute.may_fuse(logits) and has_top_k_kernel(logits, self.count, self.chosen):
            return with_rules_of(plain, fast, logits)
        return plain(logits)

    def __call__(
        self, block: Block, x: jax.Array, mask: jax.Array | None, compute: Compute
    ) -> jax.Array:
        """For x ``[batch, time, hidden]``. Where `mask` is False, no expert is read."""
        tokens, down = x.reshape(-1, self.hidden_size), block.experts_down_proj
        stacks, biases = zip(*block.experts_gate_up_proj, strict=True)
        normed, ids, weights = self.route(block, tokens, compute)
        y = moe(
            normed,
            stacks[0] if len(stacks) == 1 else stacks,
            down.weight,
            ids if mask is None else jnp.where(mask.reshape(-1, 1), ids, -1),
            weights,
            activation=self.activation,
            gate_up_bias=jnp.concatenate(biases, axis=-1) if self.bias else None,
            down_bias=down.bias,
            implementation=compute.implementation,
        )
        return y.reshape(x.shape)
