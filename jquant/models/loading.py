"""From a source to a decoder, refusing what can be refused before any weight is read."""

from collections.abc import Iterator
from typing import Any, NoReturn

from jax.typing import DTypeLike

from jquant.array import QuantizedArray
from jquant.checkpoint.container import Checkpoint
from jquant.checkpoint.placement import Placement, Tensor
from jquant.checkpoint.reader import Reader
from jquant.checkpoint.source import SourceLike
from jquant.layers.linear import Matrix
from jquant.models.decoder import Decoder
from jquant.models.families import read_spec
from jquant.models.weights import build_decoder
from jquant.packed.weight import OUTPUTS
from jquant.quantization.recipe import Recipe
from jquant.text.assets import Assets


class StoredModel:
    """A model whose small files have been read and checked, and whose weights have not."""

    def __init__(self, source: SourceLike | Checkpoint, revision: str | None) -> None:
        if isinstance(source, Checkpoint) and revision is not None:
            raise ValueError(f"revision={revision!r} applies to a Hub id, not to a Checkpoint.")
        stored = source if isinstance(source, Checkpoint) else Reader(source, revision=revision)
        if not stored.config and isinstance(stored, Reader):
            raise FileNotFoundError(
                f"{stored.source.label} has no config.json, which a language model needs. "
                "jquant.load opens tensors alone."
            )
        self._stored, self.spec = stored, read_spec(stored.config)
        self.format = stored.format if isinstance(stored, Reader) else None
        self.assets = Assets(stored.config, stored.files)
        self._table = self.spec.tensors()

    def load(self, recipe: Recipe, dtype: DTypeLike, cache: bool, placement: Placement) -> Decoder:
        """See `LanguageModel.from_pretrained`."""
        placement.check_names(self._table)
        recipe = self.spec.settle(recipe)

        def convert(name: str, tensor: Matrix) -> Matrix:
            role = self._table[name].role
            if not isinstance(tensor, QuantizedArray):
                tensor = recipe.round(name, role, tensor)
            elif recipe.bits is not None or recipe.bits_for(role) is not None:
                _refuse(recipe, f"{name} has {tensor.bits} bits")
            return self._place(placement, name, tensor)

        return build_decoder(self.spec, self._tensors(recipe, cache, placement), dtype, convert)

    def _tensors(
        self, recipe: Recipe, cache: bool, placement: Placement
    ) -> Iterator[tuple[str, Matrix]]:
        """A dense checkpoint comes a tensor at a time, so that it is never held whole."""

        def place_if_final(name: str, tensor: Tensor) -> Tensor:
            """A dense tensor that the recipe may yet round waits on the host."""
            is_final = isinstance(tensor, QuantizedArray) or recipe.embedding_bits is None
            return self._place(placement, self.spec.full_name(name), tensor) if is_final else tensor

        if isinstance(self._stored, Checkpoint):
            yield from self._stored.items()
        elif self.format is None:
            yield from self._stored.tensors()
        elif recipe.bits is not None:
            _refuse(recipe, f"its format is {self.format.name}")
        else:
            # Drop each as it is handed over, since the decoder replaces some by joined copies.
            tensors = dict(self._stored.load(cache, place_if_final))
            yield from ((name, tensors.pop(name)) for name in list(tensors))

    def _place(self, placement: Placement, name: str, tensor: Tensor) -> Any:
        """Splits the axis that the spec names or, if that does not divide, the other."""
        axis = self._table[name].split if name in self._table else OUTPUTS
        return placement(name, tensor, (axis, 1 - axis))


def _refuse(recipe: Recipe, evidence: str) -> NoReturn:
    option = "embedding_bits" if recipe.bits is None else "bits"
    raise ValueError(
        f"{option}={getattr(recipe, option)} was given, but the checkpoint is already quantized "
        f"({evidence}). Leave {option} out to run it as it is stored."
    )
