"""From a source to a decoder, refusing what can be refused before any weight is read."""

import contextlib
from collections.abc import Iterable, Iterator

from jax.typing import DTypeLike

from jquant.array import QuantizedArray
from jquant.checkpoint.container import Checkpoint
from jquant.checkpoint.placement import Placement, Tensor
from jquant.checkpoint.reader import Reader
from jquant.checkpoint.source import SourceLike
from jquant.generation import warm_up
from jquant.layers.linear import Matrix
from jquant.models.config import parse_config
from jquant.models.decoder import Decoder
from jquant.models.inputs import default_dtype
from jquant.models.weights import build_decoder, expected_shapes
from jquant.quantization.recipe import Recipe
from jquant.text.assets import Assets
from pallas_kernels import Implementation


def load_model(
    source: SourceLike | Checkpoint,
    recipe: Recipe,
    dtype: DTypeLike | None,
    revision: str | None,
    cache: bool,
    placement: Placement,
    implementation: Implementation | None,
) -> tuple[Decoder, Assets]:
    """See `LanguageModel.from_pretrained`."""
    stored: Checkpoint | Reader
    tensors: Iterable[tuple[str, Matrix]]
    if isinstance(source, Checkpoint):
        if revision is not None:
            raise ValueError(f"revision={revision!r} applies to a Hub id, not to a Checkpoint.")
        stored, tensors = source, source.items()
    else:
        stored = Reader(source, revision=revision)
        tensors = _read(stored, recipe, cache, placement)
    if not stored.config and isinstance(stored, Reader):
        raise FileNotFoundError(
            f"{stored.source.label} has no config.json, which a language model needs. "
            "jquant.load opens tensors alone."
        )
    config = parse_config(stored.config)
    dtype = default_dtype(config) if dtype is None else dtype
    assets = Assets(stored.config, stored.files)
    placement.check_names(expected_shapes(config))

    def convert(name: str, tensor: Matrix) -> Matrix:
        return placement(name, recipe.apply(config, name, tensor))

    meanwhile = warm_up.compiling_the_sampler(config.vocab_size, dtype, implementation)
    with meanwhile if isinstance(stored, Reader) else contextlib.nullcontext():
        return build_decoder(config, tensors, dtype, convert), assets


def _read(
    reader: Reader, recipe: Recipe, cache: bool, placement: Placement
) -> Iterator[tuple[str, Matrix]]:
    """A dense checkpoint comes a tensor at a time, so that it is never held whole."""

    def place_if_final(name: str, tensor: Tensor) -> Tensor:
        """A dense tensor that the recipe may yet round waits on the host."""
        is_final = isinstance(tensor, QuantizedArray) or recipe.embedding_bits is None
        return placement(name, tensor) if is_final else tensor

    if reader.format is None:
        yield from reader.tensors()
    elif recipe.bits is not None:
        recipe.refuse("bits", f"its format is {reader.format.name}")
    else:
        # Each is let go as it is handed over: the decoder replaces some by joined copies.
        tensors = dict(reader.load(cache, place_if_final))
        yield from ((name, tensors.pop(name)) for name in list(tensors))
