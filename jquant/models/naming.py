"""How a family's checkpoints name the tensors of its `ModelSpec`."""

import dataclasses
from typing import Literal

from jquant.formats.wrappers import TEXT_PREFIX, as_loaded

_BARE = "embed_tokens", "layers.", "norm.", "rotary_emb.", "per_layer_"


@dataclasses.dataclass(frozen=True)
class Naming:
    """By default, the spec's own names.

    Attributes:
        prefix, head: What the files have in place of ``model.`` and ``lm_head.``.
        renamed: Pairs of a part of the spec's name and what the files have in its place.
        skipped: The starts of names that the text model does not use, such as a vision tower's.
        fused: Whether q, k and v are one ``qkv_proj``, and gate and up one ``gate_up_proj``.
        experts: How dense experts are saved: a module for each; or stacked, with the gates before
            the ups; or stacked as ``[experts, in, out]``, with gates and ups in turn.
    """

    prefix: str = "model."
    head: str = "lm_head."
    renamed: tuple[tuple[str, str], ...] = ()
    skipped: tuple[str, ...] = ()
    fused: bool = False
    experts: Literal["separate", "stacked", "interleaved"] = "separate"

    def read(self, stored: str) -> str:
        """The spec's spelling of a name in a file. A model saved with no head has no prefix."""
        name = f"model.{stored}" if stored.startswith(_BARE) else as_loaded(stored)
        if name.startswith(TEXT_PREFIX):
            name = "model." + name.removeprefix(TEXT_PREFIX)
        for ours, theirs in self.renamed:
            name = name.replace(theirs, ours)
        return name

    def write(self, name: str) -> str:
        """Undoes `read`."""
        for ours, theirs in self.renamed:
            name = name.replace(ours, theirs)
        if name.startswith("model."):
            return self.prefix + name.removeprefix("model.")
        return self.head + name.removeprefix("lm_head.") if name.startswith("lm_head.") else name

    def is_used(self, stored: str) -> bool:
        return not self.read(stored).startswith(self.skipped)
