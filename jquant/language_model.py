"""`LanguageModel`: the public face of the decoder, its cache, its tokenizer and generation."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jquant.adapters import applying
from jquant.adapters.adapter import Adapter
from jquant.checkpoint.container import Checkpoint
from jquant.checkpoint.placement import Placement, Shardings
from jquant.checkpoint.writer import check_destination, save
from jquant.generation import prefix_cache, scoring, warm_up
from jquant.generation.answers import Token
from jquant.generation.job import Job
from jquant.models import forward, inputs, weights
from jquant.models.cache import KVCache
from jquant.models.decoder import Decoder, hidden_states, logits
from jquant.models.families import untied
from jquant.models.loading import StoredModel, check_nothing_is_lost
from jquant.models.spec import ModelSpec
from jquant.packed.checks import EncodingName
from jquant.quantization.recipe import Recipe
from jquant.quantization.rounding import GroupSize
from jquant.text.assets import Assets
from jquant.text.tokenizer import Tokenizer
from pallas_kernels import (
    Activations,
    Implementation,
    check_activations,
    check_implementation,
    nbytes,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LanguageModel:
    """A causal language model, with dense or quantized weights.

    It is a pytree whose leaves are the weights: pass it to a jitted function as an argument,
    since a model that is closed over becomes a constant of the compiled program.
    """

    decoder: Decoder
    assets: Assets = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str] | Checkpoint,
        *,
        bits: int | None = None,
        encoding: EncodingName | None = None,
        group_size: GroupSize = "auto",
        embedding_bits: int | None = None,
        activations: Activations = None,
        dtype: DTypeLike | None = None,
        implementation: Implementation | None = None,
        revision: str | None = None,
        cache: bool = True,
        mesh: jax.sharding.Mesh | None = None,
        shardings: Shardings | None = None,
    ) -> Self:
        """Loads a model, one tensor at a time, and checks that it is complete.

        Args:
            source: A Hub id, a folder, a .safetensors file or a `jquant.Checkpoint`.
            bits: Rounds the linear layers of a dense checkpoint to 2, 3, 4 or 8 bits.
            encoding: Rounds them to ``"fp8"``, ``"nvfp4"``, ``"mxfp4"`` or ``"nf4"``, which need
                no `bits`; or to ``"int"``, with 4 bits by default.
            group_size: Inputs that share a scale; None for a whole row. ``"auto"`` is the largest
                of 128, 64 and 32 that divides every layer, or the encoding's own.
            embedding_bits: Rounds the embedding and the head to integers, as one copy if tied.
            activations: ``"fp8"`` reads prompts faster and less exactly; see `jquant.matmul`.
            dtype: Of the activations, the cache and the dense weights. By default float32 on a
                CPU, and elsewhere float16 if the config says so, else bfloat16.
            implementation: Passed to every `jquant.matmul`, `jquant.take` and `jquant.sample`.
            revision: A branch, tag or commit on the Hub.
            cache: Whether to use the cache of repacked weights, as `jquant.load` does.
            mesh: Makes the model tensor-parallel over the axis ``"model"``, or else the last.
                The other axes split the batch.
            shardings: Overrides where single tensors go, as for `jquant.load`.
        """
        bits = 4 if bits is None and encoding == "int" else bits
        encoding = "int" if encoding is None else encoding
        recipe = Recipe(bits, embedding_bits, group_size, encoding=encoding)
        if group_size != "auto" and recipe.bits is None and embedding_bits is None:
            raise ValueError(
                f"group_size={group_size} has no effect without bits or embedding_bits: "
                "give one of them too, or leave it out."
            )
        dtype = None if dtype is None else inputs.check_dtype(dtype)
        check_implementation(implementation)
        check_activations(activations)
        placement, stored = Placement(mesh, shardings), StoredModel(source, revision)
        dtype = inputs.default_dtype(stored.spec) if dtype is None else dtype
        meanwhile = warm_up.compiling_the_sampler(stored.spec.vocab_size, dtype, implementation)
        with contextlib.nullcontext() if isinstance(source, Checkpoint) else meanwhile:
            decoder = stored.load(recipe, dtype, cache, placement)
        decoder = decoder.with_activations(activations)
        return cls(decoder, stored.assets).with_implementation(implementation)

    @property
    def config(self) -> ModelSpec:
        """The architecture: `vocab_size`, `context_limit`, `layers` and so on."""
        return self.decoder.spec

    @property
    def dtype(self) -> np.dtype:
        """The type of the activations, the logits and the cache."""
        return self.decoder.dtype

    @property
    def nbytes(self) -> int:
        """The memory that the weights take."""
        return nbytes(self)

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer; ValueError if the checkpoint has no tokenizer.json."""
        return self.assets.tokenizer

    def with_implementation(self, implementation: Implementation | None) -> Self:
        """The same weights, not copied, run through another implementation."""
        implementation = check_implementation(implementation)
        decoder = dataclasses.replace(self.decoder, implementation=implementation)
        return dataclasses.replace(self, decoder=decoder)

    def with_adapter(self, adapter: Adapter | str | os.PathLike[str] | None) -> Self:
        """The same weights, not copied, with a LoRA adapter beside them in place of any other.

        It takes an `Adapter`, or what `Adapter.load` does, or None for no adapter. It may be
        called under `jit` and differentiated. Another adapter of the same shapes compiles nothing.
        """
        decoder = applying.attach(self.decoder, None if adapter is None else _as_adapter(adapter))
        return dataclasses.replace(self, decoder=decoder)

    def merge_adapter(self, adapter: Adapter | str | os.PathLike[str]) -> Self:
        """A copy with the adapter added into its weights, which must be dense."""
        return dataclasses.replace(self, decoder=applying.merge(self.decoder, _as_adapter(adapter)))

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        *,
        attention_mask: ArrayLike | None = None,
        inputs_embeds: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        remat: bool = False,
    ) -> jax.Array:
        """The logits ``[batch, time, vocab]`` for `input_ids` ``[batch, time]``.

        Args:
            input_ids: Token ids.
            attention_mask: 0 for padding, on either side. A padded row gets the logits that it
                would get alone; those at the padding are finite and mean nothing.
            inputs_embeds: ``[batch, time, hidden]``, in place of ``model.embed(input_ids)``.
            segment_ids: Integers that pack several sequences in a row: a new one begins wherever
                they change, and gets the logits that it would get alone.
            remat: Whether a gradient computes each block again, and keeps only its input.
        """
        arrays = input_ids, attention_mask, inputs_embeds, segment_ids
        x = forward.last_outputs(self.decoder, forward.check(self.decoder, *arrays), remat)
        return logits(self.decoder.without_blocks(), x)

    def hidden_states(
        self,
        input_ids: ArrayLike | None = None,
        *,
        attention_mask: ArrayLike | None = None,
        inputs_embeds: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        remat: bool = False,
    ) -> jax.Array:
        """As calling the model, but gives ``[batch, time, hidden]`` after the last norm."""
        arrays = input_ids, attention_mask, inputs_embeds, segment_ids
        x = forward.last_outputs(self.decoder, forward.check(self.decoder, *arrays), remat)
        return self.config.norm.apply(self.decoder.norm, x)

    def loss(
        self,
        input_ids: ArrayLike | None = None,
        *,
        labels: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        inputs_embeds: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        remat: bool = False,
    ) -> jax.Array:
        """The mean cross-entropy of each token given those before it, from few logits at a time.

        `labels` is by default `input_ids`. As in transformers it is not shifted, and a negative
        label is left out. So are padding and each sequence's first token. The other arguments are
        those of calling the model.
        """
        if labels is None and input_ids is None:
            raise TypeError("loss needs input_ids, or labels beside inputs_embeds.")
        batch = forward.check(self.decoder, input_ids, attention_mask, inputs_embeds, segment_ids)
        return forward.loss(self.decoder, batch, labels, remat)

    def embed(self, input_ids: ArrayLike) -> jax.Array:
        """The embeddings ``[batch, time, hidden]`` that `inputs_embeds` takes."""
        return self.decoder.embed(inputs.check_tokens(input_ids, None, self.config)[0])

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        """An empty cache for `batch` rows of up to `max_length` tokens each."""
        sizes = inputs.check_size("batch", batch), inputs.check_size("max_length", max_length)
        return self.decoder.empty_cache(*sizes)

    def decode(
        self, input_ids: ArrayLike, cache: KVCache, *, attention_mask: ArrayLike | None = None
    ) -> tuple[jax.Array, KVCache]:
        """Reads `input_ids` ``[batch, time]`` after the tokens in `cache`. A pure function.

        `attention_mask` covers the new tokens only: the cache stores no padding. Tokens that the
        cache has no room for raise ValueError; under `jit` their logits are NaN instead.

        Returns:
            The logits ``[batch, time, vocab]``, and a cache that holds the new tokens too.
        """
        ids, mask = inputs.check_tokens(input_ids, attention_mask, self.config)
        inputs.check_cache(cache, self.decoder, ids.shape, mask)
        x, cache = hidden_states(self.decoder, ids, mask, cache)
        return logits(self.decoder.without_blocks(), x), cache

    def generate(
        self,
        prompts: Any,
        *,
        max_new_tokens: Any,
        seed: Any = 0,
        chat: bool | None = None,
        stop: Any = None,
        return_logprobs: bool = False,
        batch_invariant: bool = False,
        **settings: Any,
    ) -> Any:
        """Continues one prompt, or a list of any number of them.

        `max_new_tokens`, `seed`, `stop` and the settings from `tools` to `min_p` are one value, or
        a list with one for each prompt. Everything is checked before any work starts.

        Args:
            prompts: A string, token ids or a list of chat messages; or a list of any of these.
            max_new_tokens: The most tokens to add. The context limit ends a text too.
            seed: A 64-bit integer or a JAX key. Prompts that share one draw independently.
            chat: Whether text goes through the chat template; by default, if there is one.
            stop: A token id, a string, a list of these, or such a list for each prompt. Ids
                replace the model's own stop tokens, strings add to them, and ``[]`` removes them.
            return_logprobs: Also return each new token's log-probability, as `jquant.sample` does.
            batch_invariant: Give a prompt, with its own seed, the same bits in any batch. Prompts
                are then read singly, and decode in groups of a fixed size.
            **settings: Those below. The ones that change the logits apply in this order, and
                default to generation_config.json.

        Keyword Args:
            tools, chat_template_kwargs: For the chat template: a list of JSON schemas, and a dict
                of other variables, such as ``{"enable_thinking": False}``.
            logit_bias: ``{id: amount}``, added to the logits.
            repetition_penalty: Divides the positive logits, and multiplies the negative ones, of
                the tokens in the prompt and the answer.
            presence_penalty, frequency_penalty: Subtracted for a token in the answer: once, and
                for each time that it is there.
            logits_processor: A jittable function ``(ids, logits) -> logits`` for one request.
                `ids` holds the answer so far and then -1s; `logits` is float32 ``[vocab]``.
            temperature, top_k, top_p, min_p: As for `jquant.sample`. With none given, a model
                whose generation_config.json does not say ``do_sample`` is greedy.
            max_batch: The most requests that decode at once; by default 256 to 1024.
            cache_tokens: The most tokens in their cache; by default, what the device has room for.
            prefix_cache: Whether long prompts stay on the device for later calls that begin alike,
                and whether this call uses those of earlier ones. On by default.
            progress: Whether a long call shows a bar; by default, if it has several requests.

        Returns:
            The new tokens alone: text for text, without the stop token or string, and a list of
            ids for ids, with the token that ended it. A list of these for a list of prompts.
            With `return_logprobs`, a pair of that and lists of floats in the same arrangement.
        """
        settings |= {"max_new_tokens": max_new_tokens, "seed": seed, "chat": chat, "stop": stop}
        settings |= {"return_logprobs": return_logprobs, "batch_invariant": batch_invariant}
        return Job(self.decoder, self.assets, prompts, **settings).generate()

    def stream(
        self,
        prompts: Any,
        *,
        max_new_tokens: Any,
        seed: Any = 0,
        chat: bool | None = None,
        stop: Any = None,
        return_logprobs: bool = False,
        batch_invariant: bool = False,
        **settings: Any,
    ) -> Iterator[Token]:
        """As `generate`, but yields each `Token` as it is drawn, and by default shows no bar."""
        settings |= {"max_new_tokens": max_new_tokens, "seed": seed, "chat": chat, "stop": stop}
        settings |= {"return_logprobs": return_logprobs, "batch_invariant": batch_invariant}
        return Job(self.decoder, self.assets, prompts, **settings).stream()

    def complete(self, prompts: Any, *, n: int = 1, max_new_tokens: Any, **settings: Any) -> Any:
        """As `generate`, but draws `n` samples for each prompt, and says all about them.

        Returns:
            A list of `n` `Completion`s; for a list of prompts, a list of such lists. The first
            sample is the one that `generate` gives.
        """
        job = Job(self.decoder, self.assets, prompts, n, max_new_tokens=max_new_tokens, **settings)
        return job.complete()

    def score(self, prompts: Any, completions: Any, **settings: Any) -> Any:
        """The log-probability of each token of a completion, after its prompt.

        Args:
            prompts: As for `generate`.
            completions: A string or token ids for each prompt; or a list of them for one prompt.
            **settings: `chat`, `tools`, `chat_template_kwargs`, `batch_invariant`, `max_batch`
                and `progress`, as for `generate`.

        Returns:
            A float32 NumPy array; for a list of completions, a list of them.
        """
        return scoring.score(self.decoder, self.assets, prompts, completions, **settings)

    def clear_prefix_cache(self) -> None:
        """Frees the prompts that are kept for later calls. Deleting the model does so too."""
        prefix_cache.clear(self.decoder)

    def to_checkpoint(self) -> Checkpoint:
        """The weights by their torch names, with the config and the tokenizer's files."""
        named = weights.named_tensors(self.decoder)
        tensors = {name: weights.as_stored(tensor, self.config) for name, tensor in named.items()}
        has_own_head = self.config.tied and self.decoder.head is not None
        config = (untied if has_own_head else dict)(self.assets.config)
        return Checkpoint(tensors, config=config, files=self.assets.files)

    def save_pretrained(self, folder: str | os.PathLike[str], *, format: str = "jquant") -> None:
        """Writes a folder that `from_pretrained` opens, in any format of `jquant.save`."""
        check_nothing_is_lost(self.config, check_destination(folder, format))
        save(self.to_checkpoint(), folder, format=format)

    def __repr__(self) -> str:
        config = self.config
        facts = [config.model_type, f"{config.layers} layers", f"hidden size {config.hidden_size}"]
        leaves = [self.decoder.norm, *jax.tree.leaves(self)]
        if all(hasattr(leaf, "dtype") for leaf in leaves):  # jax.tree.map may put anything there.
            facts += [str(self.dtype), f"{self.nbytes / 1e6:,.1f} MB"]
        return f"LanguageModel({', '.join(facts)})"


def _as_adapter(adapter: Adapter | str | os.PathLike[str]) -> Adapter:
    return adapter if isinstance(adapter, Adapter) else Adapter.load(adapter)
