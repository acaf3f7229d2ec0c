"""From a source to a decoder, refusing what can be refused before any weight is read."""

import contextlib
import pathlib
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
from jax.typing import DTypeLike

from jquant.array import QuantizedArray
from jquant.checkpoint.container import Checkpoint
from jquant.checkpoint.placement import Placement, Tensor
from jquant.checkpoint.reader import Reader
from jquant.checkpoint.source import SourceLike
from jquant.layers.linear import Matrix
from jquant.models import rearranging
from jquant.models.decoder import Decoder
from jquant.models.families import read_spec
from jquant.models.spec import ModelSpec
from jquant.models.weights import build_decoder
from jquant.packed import meshes
from jquant.quantization.global_scale import fit_global_scale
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
        placement.check_names(list(map(self.spec.naming.write, self._table)))
        recipe = self.spec.settle(recipe)
        tensors = rearranging.from_stored(self.spec, self._tensors(recipe, cache, placement))
        global_scales: dict[str, jax.Array] = {}
        if recipe.encoding == "nvfp4":
            tensors = self._share_global_scales(tensors, global_scales)

        def convert(name: str, tensor: Matrix) -> Matrix:
            role = self._table[name].role
            if not isinstance(tensor, QuantizedArray):
                tensor = recipe.round(name, role, tensor, global_scales.get(name))
            elif recipe.bits is not None or recipe.bits_for(role) is not None:
                _refuse(recipe, f"{name} has {tensor.bits} bits")
            return self._place(placement, name, tensor)

        return build_decoder(self.spec, tensors, dtype, convert)

    def _share_global_scales(
        self, tensors: Iterator[tuple[str, Matrix]], found: dict[str, jax.Array]
    ) -> Iterator[tuple[str, Matrix]]:
        """Holds back weights that read one input until all have come, and notes a scale for them.

        vLLM joins such weights, and runs them all with one of their global scales.
        """
        sets = {name: names for names in self.spec.reader_sets() for name in names}
        waiting: dict[tuple[str, ...], list[tuple[str, Any]]] = {}
        for name, tensor in tensors:
            is_dense = name in sets and not isinstance(tensor, QuantizedArray)
            if not is_dense or tensor.shape != self._table[name].shape:
                yield name, tensor
                continue
            names = sets[name]
            waiting.setdefault(names, []).append((name, tensor))
            if len(waiting[names]) == len(names):
                weights = [meshes.replicated(w) for _, w in waiting[names]]
                fit = fit_global_scale if tensor.ndim == 2 else jax.vmap(fit_global_scale)
                found.update(dict.fromkeys(names, fit(weights)))
                yield from waiting.pop(names)
        for incomplete in waiting.values():  # `build_decoder` then names what is missing.
            yield from incomplete

    def _tensors(
        self, recipe: Recipe, cache: bool, placement: Placement
    ) -> Iterator[tuple[str, Matrix]]:
        """A dense checkpoint comes a tensor at a time, so that it is never held whole."""

        naming = self.spec.naming

        def place_if_final(stored_name: str, tensor: Tensor) -> Tensor:
            """What may yet be rounded waits on the host. So do parts of what will be sharded."""
            if (name := naming.read(stored_name)) not in self._table or ".experts." in name:
                return jax.device_get(tensor) if placement.is_given else tensor
            is_final = isinstance(tensor, QuantizedArray) or recipe.embedding_bits is None
            return self._place(placement, name, tensor) if is_final else tensor

        if isinstance(self._stored, Checkpoint):
            yield from self._stored.items()
        elif self.format is None:
            yield from self._stored.tensors(keep=naming.is_used)
        elif recipe.bits is not None:
            _refuse(recipe, f"its format is {self.format.name}")
        else:
            # Drop each as it is handed over, since the decoder replaces some by joined copies.
            tensors = dict(self._stored.load(cache, place_if_final, keep=naming.is_used))
            yield from ((name, tensors.pop(name)) for name in list(tensors))

    def unused_tensors(self) -> dict[str, Matrix]:
        """Reads those that `load` skips, such as a vision tower."""
        is_used = self.spec.naming.is_used
        if isinstance(self._stored, Checkpoint):
            return {name: tensor for name, tensor in self._stored.items() if not is_used(name)}
        return dict(self._stored.tensors(keep=lambda name: not is_used(name)))

    def _place(self, placement: Placement, name: str, tensor: Tensor) -> Any:
        """Splits the axis that the spec names or, if that does not divide, the other.

        A quantized stack is split by expert if it can be. A dense one is not: under `jit`, `moe`
        could not tell. Small layers are whole on every device.
        """
        _, shape, role, axis, *_ = self._table[name]
        by_expert = (0,) * isinstance(tensor, QuantizedArray)
        sides = (axis, 1 - axis) if len(shape) == 2 else (*by_expert, 1 + axis)
        is_large = role in ("linear", "embedding")
        return placement(self.spec.naming.write(name), tensor, sides if is_large else ())


def check_nothing_is_lost(spec: ModelSpec, folder: pathlib.Path) -> None:
    """Refuses to save a model over a checkpoint with tensors that it never loaded."""
    if not spec.naming.skipped:
        return
    names: list[str] = []
    # What is no checkpoint is for `jquant.save` to judge.
    with contextlib.suppress(OSError, ValueError), Reader(folder).open(headers_only=True) as found:
        names = list(found.entries)
    if lost := next((name for name in names if not spec.naming.is_used(name)), None):
        raise ValueError(
            f"{folder} holds tensors that a text model does not load, such as {lost}. They would "
            "be lost: choose another folder."
        )


def _refuse(recipe: Recipe, evidence: str) -> NoReturn:
    option = "embedding_bits" if recipe.bits is None else "bits"
    option = option if recipe.encoding == "int" else "encoding"
    raise ValueError(
        f"{option}={getattr(recipe, option)!r} was given, but the checkpoint is already quantized "
        f"({evidence}). Leave {option} out to run it as it is stored."
    )
