"""A model's architecture as plain data, with the one table of its tensors."""

import dataclasses
import functools
from typing import Any, Self

from jquant.layers.attention import Attention
from jquant.layers.delta_net import DeltaNet
from jquant.layers.experts import Experts
from jquant.layers.layer_embeddings import EmbeddingGate, LayerEmbeddings
from jquant.layers.mlp import GatedMLP
from jquant.layers.module import Module
from jquant.layers.norm import Norm
from jquant.layers.residual import Branch, Residual
from jquant.models.naming import Naming
from jquant.quantization.recipe import Recipe

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """One layer: a mixer of tokens, and then an MLP, experts, or both side by side.

    Attributes:
        residual_scale: Multiplies what each adds to the residual stream.
        sum_norm: On the sum of the MLP and the experts.
        embedding_gate: Then adds the token's embedding for this layer.
        output_scale: Whether a learned factor multiplies the stream at the end.
    """

    mixer: Attention | DeltaNet
    mlp: GatedMLP | None
    residual_scale: float = 1.0
    experts: Experts | None = None
    sum_norm: Norm | None = None
    embedding_gate: EmbeddingGate | None = None
    output_scale: bool = False

    @property
    def residuals(self) -> list[Residual]:
        mlps = tuple(part for part in (self.mlp, self.experts) if part is not None)
        scale, gate = self.residual_scale, self.embedding_gate
        residuals = [Residual((self.mixer,), scale), Residual(mlps, scale, self.sum_norm)]
        return residuals if gate is None else [*residuals, Residual((gate,), scale)]

    @property
    def branches(self) -> list[Branch]:
        return [part for residual in self.residuals for part in residual.branches]

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_mixer(self, **changes: Any) -> Self:
        return self.replace(mixer=dataclasses.replace(self.mixer, **changes))

    def modules(self) -> dict[str, Module]:
        """By their short names, such as ``"q_proj"``."""
        modules = [module for part in self.branches for module in part.modules()]
        modules += [n.module(self.mixer.hidden_size) for r in self.residuals for n in r.norms]
        modules += [Module("layer_scalar", (1,), is_parameter=True)] * self.output_scale
        return {module.name: module for module in modules}


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A decoder's architecture. Users see it as `LanguageModel.config`.

    Attributes:
        norm: The last, before the head.
        tied: Whether the embedding may serve as the head.
        stored_dtype: The name of the dtype that the model was saved in, if its config gives it.
        embedding_scale: Multiplies the embedding's rows.
        input_scale: Multiplies the first block's input, also where the caller gives that.
        logits_divisor: Divides the logits.
        logits_cap: Then makes them ``cap * tanh(logits / cap)``.
        overflows_float16: Whether its activations are too large for float16.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    context_limit: int
    norm: Norm
    blocks: tuple[BlockSpec, ...] = dataclasses.field(repr=False)
    tied: bool
    stored_dtype: str | None
    embedding_scale: float = 1.0
    input_scale: float = 1.0
    logits_divisor: float = 1.0
    logits_cap: float | None = None
    overflows_float16: bool = False
    layer_embeddings: LayerEmbeddings | None = None
    naming: Naming = dataclasses.field(default=Naming(), repr=False)

    @functools.cached_property
    def mixers(self) -> dict[Attention | DeltaNet, list[int]]:
        """Each distinct mixer, with its layers. It is kept, since mixers are slow to compare."""
        layers: dict[Attention | DeltaNet, list[int]] = {}
        for layer, block in enumerate(self.blocks):
            layers.setdefault(block.mixer, []).append(layer)
        return layers

    @functools.cached_property
    def is_built_in(self) -> bool:
        """Whether no layer or norm has a class of the user's own."""
        branches = [part for block in self.blocks for part in block.branches]
        norms = [norm for block in self.blocks for each in block.residuals for norm in each.norms]
        first_norms = (part.norm for part in branches)
        parts = *self.blocks, *branches, *first_norms, *norms, self.norm, self.layer_embeddings
        return all(type(part).__module__.startswith("jquant.") for part in parts if part)

    def prefix(self, layer: int) -> str:
        """Of a block's names in `tensors`."""
        return f"model.layers.{layer}."

    def tensors(self) -> dict[str, Module]:
        """The shape, role and split axis of every tensor, by name. It lists a tied head too.

        A family's files may name or fuse them otherwise: see `naming`.
        """
        size = self.vocab_size, self.hidden_size
        modules = [
            ("model.", Module("embed_tokens", size, "embedding")),
            ("model.", self.norm.module(self.hidden_size)),
            ("", Module("lm_head", size, "embedding")),
        ]
        if self.layer_embeddings is not None:
            modules += [("model.", module) for module in self.layer_embeddings.modules()]
        for layer, block in enumerate(self.blocks):
            modules += [(self.prefix(layer), module) for module in block.modules().values()]
        table = {}
        for prefix, module in modules:
            weight, bias = module.tensor_names(prefix)
            table[weight] = module
            if module.bias:
                table[bias] = Module(module.path, module.shape[:-1])
        return table

    def reader_sets(self) -> list[tuple[str, ...]]:
        """The names of the weights that read one input, such as each block's q, k and v."""
        return [
            tuple(
                block.modules()[name].tensor_names(self.prefix(layer))[0] for name in part.readers
            )
            for layer, block in enumerate(self.blocks)
            for part in block.branches
        ]

    def settle(self, recipe: Recipe) -> Recipe:
        """`recipe` with a group size for this model in place of "auto"."""
        rounded = (t for t in self.tensors().values() if t.role in ("linear", "embedding"))
        return recipe.for_inputs({t.shape[-1] for t in rounded})

    @property
    def has_length_dependent_rope(self) -> bool:
        return any(block.mixer.rope.limit is not None for block in self.blocks)

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def norm_epsilon(self) -> float:
        return self.norm.epsilon

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(block.mixer.window for block in self.blocks)

    @property
    def intermediate_size(self) -> int:
        """The width of the first block's MLP, or else of one of its experts."""
        mlp = self.blocks[0].mlp or self.blocks[0].experts
        assert mlp is not None
        return mlp.width

    @property
    def biased(self) -> tuple[str, ...]:
        return tuple(name for name, module in self.blocks[0].modules().items() if module.bias)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cached properties, which would change a trace's key on disk."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __getattr__(self, name: str) -> Any:
        """Some sizes of the first attention layer."""
        if name in ("heads", "kv_heads", "head_dim", "frequencies", "qk_norm"):
            for block in self.blocks:
                if isinstance(block.mixer, Attention):
                    return getattr(block.mixer, name)
        raise AttributeError(f"A model's config has no attribute {name!r}.")
