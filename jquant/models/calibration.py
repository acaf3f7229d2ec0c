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
from jquant.layers.attention import locate
from jquant.layers.linear import Linear, embed, linear
from jquant.models.assembly import Modules, assemble, take_apart
from jquant.models.block import Block, attention_heads, gated_units
from jquant.models.cache import LayerCache
from jquant.models.config import Config
from jquant.models.decoder import Decoder
from jquant.models.weights import module_path
from jquant.quantization.hessian import Moments, moments
from jquant.quantization.solver import Scheme, solve
from jquant.tasks.windows import Windows
from pallas_kernels import rms_norm

_BATCH_TOKENS = 2048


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
    """Some windows' two streams, ``[batch, time, hidden]``; `real` is False for padding."""

    dense: jax.Array
    quantized: jax.Array
    real: jax.Array


class _Branch(NamedTuple):
    """Attention or the MLP, by their modules' names: ``x + writer(f(readers(norm(x))))``."""

    norm: str
    readers: tuple[str, ...]
    writer: str


_ATTENTION = _Branch("input_layernorm", ("q_proj", "k_proj", "v_proj"), "o_proj")
_MLP = _Branch("post_attention_layernorm", ("gate_proj", "up_proj"), "down_proj")


def calibrate(
    dense: Decoder, start: Decoder, windows: Windows, scheme: Scheme, damping: float | None
) -> Iterator[tuple[Block, BlockReport]]:
    """Yields each block of `dense`, quantized. `start` has the embedding that they will follow."""
    size = max(1, _BATCH_TOKENS // windows.ids.shape[1])
    batches = [
        Batch(_embed(dense, ids), _embed(start, ids), jnp.asarray(real))
        for ids, real in windows.batches(size)
    ]
    for index, block in enumerate(dense.blocks):
        modules = take_apart(block, dense.config)
        fit = _BlockFit(modules, index, dense.config, scheme, damping, windows.tokens)
        for branch in _ATTENTION, _MLP:
            fit.fit_readers(branch, batches)
            fit.fit_writer(branch, batches)
        error = np.sqrt(np.sum([_squared_error(batch) for batch in batches]) / windows.tokens)
        report = BlockReport(index, fit.errors, float(error))
        yield assemble(_with_weights(modules, fit.packed)), report


@dataclasses.dataclass
class _BlockFit:
    """One block on its way. `rounded` runs the quantized stream, with dense copies of the codes."""

    dense: Modules
    index: int
    config: Config
    scheme: Scheme
    damping: float | None
    tokens: int

    def __post_init__(self) -> None:
        self.rounded = self.dense
        self.packed: dict[str, QuantizedArray] = {}
        self.errors: dict[str, float] = {}

    def fit_readers(self, branch: _Branch, batches: Sequence[Batch]) -> None:
        """Quantizes the layers that read the normed stream."""
        gain = self.dense[branch.norm]
        total = _no_moments(len(gain), len(gain))
        for batch in batches:
            total = _add_reader_moments(total, batch, gain, self.config.norm_epsilon)
        self._fit(branch.readers, _through(total, self._weights(branch.readers)))

    def fit_writer(self, branch: _Branch, batches: list[Batch]) -> None:
        """Quantizes the layer that adds to the stream, and moves `batches` past the branch."""
        layer = self.dense[branch.writer]
        window = self.config.windows[self.index] if branch is _ATTENTION else None
        total, inputs = _no_moments(*layer.weight.shape[::-1]), []
        for i, batch in enumerate(batches):
            dense_input = _inner(self.dense, batch.dense, branch, self.config, window)
            batches[i] = batch._replace(dense=_write(batch.dense, dense_input, layer))
            inputs.append(_inner(self.rounded, batch.quantized, branch, self.config, window))
            total = _add_writer_moments(total, batches[i], inputs[i], layer)
        self._fit((branch.writer,), total)
        layer = self.rounded[branch.writer]
        for i, batch in enumerate(batches):
            batches[i] = batch._replace(quantized=_write(batch.quantized, inputs[i], layer))

    def _weights(self, names: tuple[str, ...]) -> tuple[jax.Array, ...]:
        return tuple(self.dense[name].weight for name in names)

    def _fit(self, names: tuple[str, ...], total: Moments) -> None:
        weights = self._weights(names)
        solutions = solve(weights, total, self.tokens, self.damping, self.scheme)
        for name, weight, solution in zip(names, weights, solutions, strict=True):
            if not solution.sound:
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
        return ValueError(f"{module_path(self.index, (broken or names)[0])} {problem}.")


def _with_weights(modules: Modules, weights: dict) -> Modules:
    return {**modules, **{name: modules[name]._replace(weight=w) for name, w in weights.items()}}


def _embed(decoder: Decoder, ids: np.ndarray) -> jax.Array:
    return embed(decoder.embedding, jnp.asarray(ids), decoder.dtype, decoder.implementation)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _inner(
    modules: Modules, x: jax.Array, branch: _Branch, config: Config, window: int | None
) -> jax.Array:
    """The input of the branch's writer. Padding comes last, so no real token sees it."""
    block = assemble(modules, join=False)
    if branch == _MLP:
        return gated_units(block, x, config, None)
    batch, time, _ = x.shape
    empty = jnp.zeros((batch, config.kv_heads, time, config.head_dim), x.dtype)
    positions = locate(
        jnp.zeros(batch, jnp.int32), jnp.ones((batch, time), bool), config.frequencies
    ).as_prompt()
    return attention_heads(block, x, LayerCache(empty, empty), positions, config, window, None)[0]


@jax.jit
def _write(x: jax.Array, inputs: jax.Array, layer: Linear) -> jax.Array:
    return x + linear(inputs, layer, None)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _no_moments(inputs: int, outputs: int) -> Moments:
    return Moments(*(jnp.zeros((inputs, n), jnp.float32) for n in (inputs, outputs)))


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _add_reader_moments(total: Moments, batch: Batch, gain: jax.Array, epsilon: float) -> Moments:
    """The drift is that of the inputs themselves, which are fewer than the outputs."""
    dense, quantized = (
        jnp.where(batch.real[..., None], rms_norm(x.astype(jnp.float32), gain, epsilon), 0)
        for x in (batch.dense, batch.quantized)
    )
    return jax.tree.map(jnp.add, total, moments(quantized, dense - quantized))


@jax.jit
def _through(total: Moments, weights: tuple[jax.Array, ...]) -> Moments:
    """Turns a drift of the inputs into that of the outputs."""
    return total._replace(drift=total.drift @ jnp.concatenate(weights).astype(jnp.float32).T)


@functools.partial(jax.jit, donate_argnums=0)
def _add_writer_moments(total: Moments, batch: Batch, inputs: jax.Array, layer: Linear) -> Moments:
    """The dense stream is past the layer, and the other before it: its whole error is a miss."""
    misses = batch.dense.astype(jnp.float32) - _write(batch.quantized, inputs, layer)
    weight = _token_weights(batch)
    return jax.tree.map(jnp.add, total, moments(inputs * weight, misses * weight))


def _token_weights(batch: Batch) -> jax.Array:
    """One over each hidden state's norm, since later layers see only its direction.

    Without this, the few tokens whose states are hundreds of times the usual size rule the sums.
    """
    squares = jnp.sum(batch.dense.astype(jnp.float32) ** 2, axis=-1)
    return jnp.where(batch.real & (squares != 0), jax.lax.rsqrt(squares), 0)[..., None]


@jax.jit
def _squared_error(batch: Batch) -> jax.Array:
    return jnp.sum(
        ((batch.dense.astype(jnp.float32) - batch.quantized) * _token_weights(batch)) ** 2
    )
