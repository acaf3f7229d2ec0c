"""Puts an adapter beside a decoder's weights, or into them."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jquant.adapters import peft
from jquant.adapters.adapter import Adapter
from jquant.adapters.peft import Factors
from jquant.adapters.targets import all_targets
from jquant.array import QuantizedArray
from jquant.layers.linear import Adapted, Linear
from jquant.models import parallel, rows
from jquant.models.decoder import Decoder
from jquant.models.spec import ModelSpec


def attach(decoder: Decoder, adapter: Adapter | None) -> Decoder:
    """With `adapter` in place of any that it has. No weight is copied."""

    def beside(layer: Linear, factors: Factors, parts: tuple[int, ...]) -> Adapted:
        a, b = parallel.replicate(factors, decoder.norm)
        return Adapted(layer, a, b, parts)

    def base(node: Any) -> Any:
        return node.base if isinstance(node, Adapted) else node

    blocks = jax.tree.map(base, decoder.blocks, is_leaf=lambda node: isinstance(node, Adapted))
    decoder = dataclasses.replace(decoder, blocks=blocks)
    return decoder if adapter is None else _apply(decoder, adapter, beside, decoder.dtype)


def merge(decoder: Decoder, adapter: Adapter) -> Decoder:
    def into(layer: Linear, factors: Factors, _: tuple[int, ...]) -> Linear:
        if isinstance(layer.weight, QuantizedArray):
            raise ValueError(
                "An adapter is merged into dense weights only: most of its changes are smaller "
                "than a quantization step, so rounding would lose them. Use with_adapter, or "
                "merge it into the dense model and quantize that."
            )
        change = jnp.matmul(factors.b, factors.a, precision="highest")
        return layer._replace(weight=(layer.weight + change).astype(layer.weight.dtype))

    return _apply(attach(decoder, None), adapter, into, jnp.float32)


def _apply(decoder: Decoder, adapter: Adapter, change: Callable[..., Any], dtype: Any) -> Decoder:
    """Gives `change` each layer that is adapted, its scaled factors, and `Adapted.parts`."""
    blocks = list(decoder.blocks)
    for index, own in _by_layer(decoder.spec, adapter).items():
        spec, fields = decoder.spec.blocks[index], dict(vars(blocks[index]))
        modules = spec.modules()

        def changed(
            layer: Linear, names: Sequence[str], own: Any = own, modules: Any = modules
        ) -> Any:
            parts = [(own.get(name), rows.count(modules[name])) for name in names]
            if all(factors is None for factors, _ in parts):
                return layer
            ranks, sizes = {f and len(f.a) for f, _ in parts}, tuple(n for _, n in parts)
            joined = jax.tree.map(lambda x: x.astype(dtype), _join(parts))
            return change(layer, joined, sizes if len(ranks) == 1 else (sum(sizes),))

        readers = {name for part in spec.branches for name in part.readers}
        fields |= {name: changed(fields[name], [name]) for name in own.keys() - readers}
        for part in spec.branches:
            layers = fields[part.joined]
            names = [part.readers] if len(layers) == 1 else [[name] for name in part.readers]
            fields[part.joined] = tuple(map(changed, layers, names))
        blocks[index] = blocks[index]._replace(**fields)
    return dataclasses.replace(decoder, blocks=tuple(blocks))


def _by_layer(spec: ModelSpec, adapter: Adapter) -> dict[int, dict[str, Factors]]:
    """The factors for each block's modules, with the scale in `b`."""
    targets, settings = all_targets(spec), adapter.settings
    found: dict[int, dict[str, Factors]] = collections.defaultdict(dict)
    for path, (a, b) in adapter.factors.items():
        if not spec.naming.is_used(f"{path}.weight"):  # In a vision tower, say.
            continue
        target = targets.get(spec.naming.read(f"{path}.weight").removesuffix(".weight"))
        if target is None:
            raise ValueError(
                f"The adapter changes {path}, which is no linear layer in a block of this "
                f"{spec.model_type} model. Experts, embeddings and the head take no adapter."
            )
        if (shape := (len(b), a.shape[1])) != target.shape:
            raise ValueError(
                f"The adapter is another model's: its {path} is {list(shape)}, and this one's is "
                f"{list(target.shape)}."
            )
        pieces = rows.split(b * peft.scale(settings, path), [rows.count(m) for m in target.parts])
        for module, piece in zip(target.parts, pieces, strict=True):
            found[target.layer][module.name] = Factors(a, piece)
    if not found:
        raise ValueError("The adapter changes no layer of the text model.")
    return found


def _join(parts: Sequence[tuple[Factors | None, int]]) -> Factors:
    """One pair for layers that were concatenated, from each one's pair and number of outputs."""
    a = jnp.concatenate([factors.a for factors, _ in parts if factors is not None])
    b = [jnp.zeros((n, 0), a.dtype) if factors is None else factors.b for factors, n in parts]
    return Factors(a, jax.scipy.linalg.block_diag(*b))
