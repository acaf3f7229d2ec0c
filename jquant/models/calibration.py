"""GPTQ for a whole decoder, a block at a time.

Two residual streams go through the model side by side: the dense model's, and that of the layers
quantized so far. Each layer reads the second and is fitted to give what the first has, so it makes
up for the errors before it. Only the streams at the current block are held.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import QuantizedArray
from jquant.layers.linear import Compute, Linear, linear
from jquant.layers.rope import locate
from jquant.layers.sublayer import Block, Sublayer
from jquant.models.decoder import Decoder
from jquant.models.joining import Modules, to_block, to_modules
from jquant.models.spec import BlockSpec, ModelSpec
from jquant.quantization.hessian import Moments, moments
from jquant.quantization.solver import Scheme, solve
from pallas_kernels import rms_norm


class BlockReport(NamedTuple):
    """How a block came out, on the calibration tokens.

    Attributes:
        block: Its index.
        layer_errors: For each layer, such as ``"q_proj"``, the norm of the error that rounding adds
            to its outputs, relative to theirs.
        output_error: The root mean square, over tokens, of the relative distance from the dense
            model's hidden state after this block. It counts the earlier blocks' errors too.
    """

    block: int
    layer_errors: dict[str, float]
    output_error: float


class Batch(NamedTuple):
    """Some windows' two streams, ``[batch, time, hidden]``; `mask` is False for padding."""

    dense: jax.Array
    quantized: jax.Array
    mask: jax.Array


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
    batches = [Batch(dense.embed(i), start.embed(i), mask) for i, mask in jax.device_put(windows)]
    for index, (block, spec) in enumerate(zip(dense.blocks, dense.spec.blocks, strict=True)):
        modules = to_modules(block, spec)
        fit = _BlockFit(modules, index, dense.spec, scheme, damping, tokens)
        for part in spec.sublayers:
            fit.fit_readers(part, batches)
            fit.fit_writer(part, batches)
        error = np.sqrt(np.sum([_squared_error(batch) for batch in batches]) / tokens)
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

    def fit_readers(self, part: Sublayer, batches: Sequence[Batch]) -> None:
        """Quantizes the layers that read the normed stream."""
        norm = self.dense[part.norm]
        total = _no_moments(len(norm), len(norm))
        for batch in batches:
            total = _add_reader_moments(total, batch, norm, self.model.norm_epsilon)
        self._fit(part.readers, _through(total, self._weights(part.readers)))

    def fit_writer(self, part: Sublayer, batches: list[Batch]) -> None:
        """Quantizes the layer that adds to the stream, and moves `batches` past the sublayer."""
        layer, scale = self.dense[part.writer], self.spec.residual_scale
        total, inputs = _no_moments(*layer.weight.shape[::-1]), []
        for i, batch in enumerate(batches):
            dense_input = _writer_input(self.dense, batch.dense, part, self.spec)
            batches[i] = batch._replace(dense=_write(batch.dense, dense_input, layer, scale))
            inputs.append(_writer_input(self.rounded, batch.quantized, part, self.spec))
            total = _add_writer_moments(total, batches[i], inputs[i], layer, scale)
        self._fit((part.writer,), total)
        layer = self.rounded[part.writer]
        for i, batch in enumerate(batches):
            batches[i] = batch._replace(quantized=_write(batch.quantized, inputs[i], layer, scale))

    def _weights(self, names: tuple[str, ...]) -> tuple[jax.Array, ...]:
        return tuple(self.dense[name].weight for name in names)

    def _fit(self, names: tuple[str, ...], total: Moments) -> None:
        weights = self._weights(names)
        solutions = solve(weights, total, self.tokens, self.damping, self.scheme)
        for name, weight, solution in zip(names, weights, solutions, strict=True):
            if not solution.is_finite:
                raise self._overflow(names, total)
            self.packed[name], self.errors[name] = solution.pack(self.scheme), float(solution.error)
            rounded = solution.rounded.astype(weight.dtype)
            self.rounded = _with_weights(self.rounded, {name: rounded})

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
        return ValueError(f"{self.model.path(self.index, module)} {problem}.")


def _with_weights(modules: Modules, weights: dict) -> Modules:
    return {**modules, **{name: modules[name]._replace(weight=w) for name, w in weights.items()}}


@functools.partial(jax.jit, static_argnums=(2, 3))
def _writer_input(modules: Modules, x: jax.Array, part: Sublayer, spec: BlockSpec) -> jax.Array:
    """Padding comes last, so no token sees it."""
    batch, time, _ = x.shape
    cache = jax.tree.map(jnp.zeros_like, spec.mixer.cache_shapes(batch, time, x.dtype))
    offset = jnp.broadcast_to(jnp.arange(time), (batch, time))
    positions = locate(offset, None, spec.mixer.frequencies).as_prompt()
    return part.writer_input(to_block(modules, spec, join=False), x, cache, positions, Compute())[0]


@functools.partial(jax.jit, static_argnums=3)
def _write(x: jax.Array, inputs: jax.Array, layer: Linear, scale: float) -> jax.Array:
    return x + linear(inputs, layer, Compute()) * scale


@functools.partial(jax.jit, static_argnums=(0, 1))
def _no_moments(inputs: int, outputs: int) -> Moments:
    return Moments(*(jnp.zeros((inputs, n), jnp.float32) for n in (inputs, outputs)))


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _add_reader_moments(total: Moments, batch: Batch, norm: jax.Array, epsilon: float) -> Moments:
    """Sums the drift of the inputs, which are fewer than the outputs; `_through` converts it."""
    dense, quantized = (
        jnp.where(batch.mask[..., None], rms_norm(x.astype(jnp.float32), norm, epsilon), 0)
        for x in (batch.dense, batch.quantized)
    )
    return jax.tree.map(jnp.add, total, moments(quantized, dense - quantized))


@jax.jit
def _through(total: Moments, weights: tuple[jax.Array, ...]) -> Moments:
    """Turns a drift of the inputs into that of the outputs."""
    return total._replace(drift=total.drift @ jnp.concatenate(weights).astype(jnp.float32).T)


@functools.partial(jax.jit, static_argnums=4, donate_argnums=0)
def _add_writer_moments(
    total: Moments, batch: Batch, inputs: jax.Array, layer: Linear, scale: float
) -> Moments:
    """The dense stream is already past the layer, which is to close the whole gap to it."""
    gap = (batch.dense.astype(jnp.float32) - _write(batch.quantized, inputs, layer, scale)) / scale
    weight = _token_weights(batch)
    return jax.tree.map(jnp.add, total, moments(inputs * weight, gap * weight))


def _token_weights(batch: Batch) -> jax.Array:
    """One over each hidden state's norm, since later layers see only its direction.

    Without this, the few tokens whose states are hundreds of times the usual size rule the sums.
    """
    squares = jnp.sum(batch.dense.astype(jnp.float32) ** 2, axis=-1)
    return jnp.where(batch.mask & (squares != 0), jax.lax.rsqrt(squares), 0)[..., None]


@jax.jit
def _squared_error(batch: Batch) -> jax.Array:
    gap = batch.dense.astype(jnp.float32) - batch.quantized
    return jnp.sum((gap * _token_weights(batch)) ** 2)
