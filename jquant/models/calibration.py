"""GPTQ for a whole decoder, a block at a time.

Two residual streams go through the model side by side: the dense model's, and that of the layers
quantized so far. Each layer reads the second and is fitted to give what the first has, so it makes
up for the errors before it. Only the streams at the current block are held.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import QuantizedArray, stack
from jquant.layers.cache import LayerCache
from jquant.layers.experts import Experts
from jquant.layers.module import Block
from jquant.layers.residual import Residual
from jquant.layers.sublayer import Sublayer
from jquant.models import streams
from jquant.models.decoder import Decoder
from jquant.models.expert_calibration import fit_experts
from jquant.models.joining import Modules, to_block, to_modules
from jquant.models.spec import ModelSpec
from jquant.models.streams import Batch, Stream
from jquant.quantization.hessian import Moments
from jquant.quantization.solver import Scheme, Solution, solve


class BlockReport(NamedTuple):
    """How a block came out, on the calibration tokens.

    Attributes:
        block: Its index.
        layer_errors: For each layer, such as ``"q_proj"``, the norm of the error that rounding adds
            to its outputs, relative to theirs. For experts, the mean of that.
        output_error: The root mean square, over tokens, of the relative distance from the dense
            model's hidden state after this block. It counts the earlier blocks' errors too.
    """

    block: int
    layer_errors: dict[str, float]
    output_error: float


def calibrate(
    dense: Decoder,
    start: Decoder,
    windows: Sequence[tuple[np.ndarray, np.ndarray]],
    scheme: Scheme,
    damping: float | None,
) -> Iterator[tuple[Block, BlockReport]]:
    """Yields each block of `dense`, quantized. `start` has the embedding that they will follow.

    `windows` holds batches of ids ``[batch, time]``, each with a mask that is False for padding.
    """
    tokens = sum(int(mask.sum()) for _, mask in windows)
    inputs = [(dense.inputs(i), start.inputs(i), mask) for i, mask in jax.device_put(windows)]
    batches = [Batch(Stream(a[0]), Stream(b[0]), mask) for a, b, mask in inputs]
    embeddings = [(a[1], b[1]) for a, b, _ in inputs]
    del inputs
    caches: dict[int | None, list[tuple[LayerCache, LayerCache]]] = {}  # That later layers read.
    for index, (block, spec) in enumerate(zip(dense.blocks, dense.spec.blocks, strict=True)):
        for i, batch in enumerate(batches):
            read = caches[spec.mixer.cache_of][i] if spec.mixer.cache_of in caches else (None, None)
            a, b = (
                Stream(stream.x, None if own is None else own[index], cache)
                for stream, own, cache in zip(batch[:2], embeddings[i], read, strict=True)
            )
            batches[i] = Batch(a, b, batch.mask)
        modules, before = to_modules(block, spec), list(batches) if spec.mixer.shares_cache else []
        fit = _BlockFit(modules, index, dense.spec, scheme, damping, tokens)
        for residual in spec.residuals:
            fit.fit_residual(residual, batches)
        if before:
            caches[index] = list(map(fit.filled_caches, before))
        error = np.sqrt(np.sum([streams.squared_error(batch) for batch in batches]) / tokens)
        report = BlockReport(index, fit.errors, float(error))
        yield to_block(_with_weights(modules, fit.packed), spec), report


@dataclasses.dataclass
class _BlockFit:
    """A block being quantized. `rounded` runs the quantized stream, with dequantized weights."""

    dense: Modules
    index: int
    model: ModelSpec
    scheme: Scheme
    damping: float | None
    tokens: int

    def __post_init__(self) -> None:
        self.spec, self.rounded = self.model.blocks[self.index], self.dense
        self.packed: dict[str, QuantizedArray] = {}
        self.errors: dict[str, float] = {}

    def fit_residual(self, residual: Residual, batches: list[Batch]) -> None:
        """Quantizes its layers, and moves `batches` past it."""
        if (only := residual.only_sublayer) is not None:
            self._fit_readers(only, batches)
            self._fit_writer_to_stream(only, residual.scale, batches)
            return
        for part in residual.branches:
            if isinstance(part, Experts):
                self._fit_experts(part, batches)
            else:
                self._fit_readers(part, batches)
                self._fit_writer_to_output(part, batches)
        for i, batch in enumerate(batches):
            batches[i] = Batch(*self._both(streams.add_residual, batch, residual), batch.mask)

    def filled_caches(self, batch: Batch) -> tuple[LayerCache, LayerCache]:
        return self._both(streams.filled_cache, batch)

    def _both(self, run: Callable[..., Any], batch: Batch, *static: Any) -> tuple[Any, Any]:
        """One of the functions of `streams`, on each stream with its own weights."""
        rest = batch.mask, *static, self.spec
        return run(self.dense, batch.dense, *rest), run(self.rounded, batch.quantized, *rest)

    def _fit_readers(self, part: Sublayer, batches: Sequence[Batch]) -> None:
        total = streams.no_moments(self.model.hidden_size, self.model.hidden_size)
        for batch in batches:
            inputs = streams.normed(self.dense, batch, part.norm)
            total = streams.add_input_moments(total, *inputs, batch.mask)
        self._fit(part.readers, streams.through(total, self._weights(part.readers)))

    def _fit_writer_to_stream(self, part: Sublayer, scale: float, batches: list[Batch]) -> None:
        """A layer that adds straight to the stream can close the whole gap between the two."""
        layer = self.dense[part.writer]
        total, inputs = streams.no_moments(*layer.weight.shape[::-1]), []
        for i, batch in enumerate(batches):
            dense, quantized = self._both(streams.writer_input, batch, part)
            batches[i] = batch._replace(dense=streams.write(batch.dense, dense, layer, scale))
            total = streams.add_gap_moments(total, batches[i], quantized, layer, scale)
            inputs.append(quantized)
        self._fit((part.writer,), total)
        layer = self.rounded[part.writer]
        for i, batch in enumerate(batches):
            quantized = streams.write(batch.quantized, inputs[i], layer, scale)
            batches[i] = batch._replace(quantized=quantized)

    def _fit_writer_to_output(self, part: Sublayer, batches: Sequence[Batch]) -> None:
        """Before a norm, or beside another branch, it can only give what the dense layer gives."""
        weights = self._weights((part.writer,))
        total = streams.no_moments(weights[0].shape[1], weights[0].shape[1])
        for batch in batches:
            inputs = self._both(streams.writer_input, batch, part)
            total = streams.add_input_moments(total, *inputs, streams.token_weights(batch))
        self._fit((part.writer,), streams.through(total, weights))

    def _fit_experts(self, experts: Experts, batches: Sequence[Batch]) -> None:
        fitted = [
            [(solution.pack(self.scheme), float(solution.error)) for solution in solutions]
            for solutions in fit_experts(self.dense, experts, batches, self._solve)
        ]
        for i, name in enumerate((*experts.readers, experts.writer)):
            weights, errors = zip(*(expert[i] for expert in fitted), strict=True)
            self.packed[name], self.errors[name] = stack(weights), float(np.mean(errors))
            self.rounded = _with_weights(self.rounded, {name: self.packed[name]})

    def _weights(self, names: tuple[str, ...]) -> tuple[jax.Array, ...]:
        return tuple(self.dense[name].weight for name in names)

    def _fit(self, names: tuple[str, ...], total: Moments) -> None:
        weights = self._weights(names)
        solutions = self._solve(names, weights, total, self.tokens)
        for name, weight, solution in zip(names, weights, solutions, strict=True):
            self.packed[name], self.errors[name] = solution.pack(self.scheme), float(solution.error)
            rounded = solution.rounded.astype(weight.dtype)
            self.rounded = _with_weights(self.rounded, {name: rounded})

    def _solve(
        self, names: tuple[str, ...], weights: tuple[jax.Array, ...], total: Moments, tokens: int
    ) -> tuple[Solution, ...]:
        solutions = solve(weights, total, tokens, self.damping, self.scheme)
        if not all(solution.is_finite for solution in solutions):
            raise self._overflow(names, total)
        return solutions

    def _overflow(self, names: tuple[str, ...], total: Moments) -> ValueError:
        weights, problem = self._weights(names), "has weights too large for 16-bit scales"
        broken = [n for n, w in zip(names, weights, strict=True) if not jnp.isfinite(w).all()]
        if broken:
            problem = "holds NaN or infinity"
        elif not all(jnp.isfinite(sums).all() for sums in total):
            problem = "gets NaN or infinity as input. Check the weights before it"
            if weights[0].dtype == jnp.float16:
                problem += ", or use the dtype float32, in case activations overflow float16"
        module = self.spec.modules()[(broken or names)[0]]
        path = self.model.naming.write(self.model.prefix(self.index) + module.path)
        return ValueError(f"{path} {problem}.")


def _with_weights(modules: Modules, weights: dict) -> Modules:
    return {**modules, **{name: modules[name]._replace(weight=w) for name, w in weights.items()}}
