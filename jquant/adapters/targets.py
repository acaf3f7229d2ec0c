"""The layers of a model that an adapter may change, by the paths that PEFT gives them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jquant.formats.wrappers import TEXT_PREFIX
from jquant.layers.module import Module
from jquant.models.rearranging import FUSED
from jquant.models.spec import ModelSpec

Targets = str | Sequence[str] | None


class Target(NamedTuple):
    """A module of transformers' model. If it is a fused one, it is several of a block's."""

    layer: int
    parts: tuple[Module, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]


def all_targets(spec: ModelSpec) -> dict[str, Target]:
    """Every linear layer in a block, but for experts, by its path in the spec's spelling."""
    found: dict[str, Target] = {}
    for layer, block in enumerate(spec.blocks):
        own = {m.path: m for m in block.modules().values() if m.is_linear and len(m.shape) == 2}
        parts: dict[str, tuple[Module, ...]] = {path: (module,) for path, module in own.items()}
        for fused, names in FUSED.items() if spec.naming.fused else ():
            parent = next(path for path in own if path.endswith(names[0])).removesuffix(names[0])
            parts[parent + fused] = tuple(own[parent + name] for name in names)
            for name in names:
                del parts[parent + name]
        found |= {spec.prefix(layer) + path: Target(layer, each) for path, each in parts.items()}
    return found


def choose(spec: ModelSpec, targets: Targets) -> dict[str, Target]:
    """Those that `Adapter.create` documents, by their paths in transformers' model."""
    # Whatever its files say, transformers keeps a multimodal model's text part here.
    prefix = "model." if spec.naming.prefix == "model." else TEXT_PREFIX
    found = {prefix + path.removeprefix("model."): t for path, t in all_targets(spec).items()}
    if targets is None or targets == "all-linear":
        return {path: target for path, target in found.items() if target.parts[0].role == "linear"}
    if not isinstance(targets, str) and not (targets and all(isinstance(t, str) for t in targets)):
        raise TypeError(
            f"targets must be a list of names or a regular expression; got {targets!r}."
        )
    chosen: dict[str, Target] = {}
    for name in [targets] if isinstance(targets, str) else targets:
        pattern = rf"(.*\.)?({name if isinstance(targets, str) else re.escape(name)})"
        if not (fitting := {p: target for p, target in found.items() if re.fullmatch(pattern, p)}):
            names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in found))
            raise ValueError(
                f"targets has {name!r}, which is none of this model's {names}. Experts, embeddings "
                "and the head take no adapter."
            )
        chosen |= fitting
    return dict(sorted(chosen.items()))
