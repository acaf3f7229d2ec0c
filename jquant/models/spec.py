"""A model's architecture as plain data, with the one table of its tensors."""

import dataclasses
from typing import Any, Self

from jquant.layers.attention import Attention
from jquant.layers.mlp import GatedMLP
from jquant.layers.sublayer import Module, Sublayer
from jquant.quantization.recipe import Recipe

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """One layer: a mixer of tokens and an MLP, whose outputs `residual_scale` multiplies."""

    mixer: Attention
    mlp: GatedMLP
    residual_scale: float = 1.0

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return self.mixer, self.mlp

    def with_mixer(self, **changes: Any) -> Self:
        return dataclasses.replace(self, mixer=dataclasses.replace(self.mixer, **changes))

    def modules(self) -> dict[str, Module]:
        """By their short names, such as ``"q_proj"``."""
        return {module.name: module for part in self.sublayers for module in part.modules()}


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A decoder's architecture. Users see it as `LanguageModel.config`.

    Attributes:
        tied: Whether the embedding may serve as the head.
        stored_dtype: The name of the dtype that the model was saved in, if its config gives it.
        embedding_scale: Multiplies the embeddings.
        logits_divisor: Divides the logits.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    context_limit: int
    norm_epsilon: float
    blocks: tuple[BlockSpec, ...] = dataclasses.field(repr=False)
    tied: bool
    stored_dtype: str | None
    embedding_scale: float = 1.0
    logits_divisor: float = 1.0

    def path(self, layer: int, module: Module) -> str:
        """A block's module in a checkpoint, such as ``model.layers.0.mlp.up_proj``."""
        return f"model.layers.{layer}.{module.path}"

    def full_name(self, name: str) -> str:
        """The name in `tensors`: a model saved without its head lacks the prefix."""
        is_bare = name.startswith(("embed_tokens.", "layers.", "norm.", "rotary_emb."))
        return f"model.{name}" if is_bare else name

    def tensors(self) -> dict[str, Module]:
        """The shape, role and split axis of every tensor, by name. It lists a tied head too."""
        size = self.vocab_size, self.hidden_size
        table = {
            EMBEDDING: Module("model.embed_tokens", size, "embedding"),
            NORM: Module("model.norm", size[1:]),
            HEAD: Module("lm_head", size, "embedding"),
        }
        for layer, block in enumerate(self.blocks):
            for module in block.modules().values():
                path = self.path(layer, module)
                table[f"{path}.weight"] = module
                if module.bias:
                    table[f"{path}.bias"] = Module(module.path, module.shape[:1])
        return table

    def reader_sets(self) -> list[tuple[str, ...]]:
        """The names of the weights that read one input, such as each block's q, k and v."""
        return [
            tuple(f"{self.path(layer, block.modules()[name])}.weight" for name in part.readers)
            for layer, block in enumerate(self.blocks)
            for part in block.sublayers
        ]

    def settle(self, recipe: Recipe) -> Recipe:
        """`recipe` with a group size for this model in place of "auto"."""
        return recipe.for_inputs({t.shape[1] for t in self.tensors().values() if t.role != "dense"})

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(block.mixer.window for block in self.blocks)

    @property
    def intermediate_size(self) -> int:
        return self.blocks[0].mlp.width

    @property
    def biased(self) -> tuple[str, ...]:
        return tuple(name for name, module in self.blocks[0].modules().items() if module.bias)

    def __getattr__(self, name: str) -> Any:
        """Some sizes of the first block's mixer."""
        if name not in ("heads", "kv_heads", "head_dim", "frequencies", "qk_norm"):
            raise AttributeError(f"A model's config has no attribute {name!r}.")
        return getattr(self.blocks[0].mixer, name)
