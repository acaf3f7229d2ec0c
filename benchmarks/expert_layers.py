"""The expert layers of four models, with random weights and routings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.encodings import DISTINCT, VARIANTS, random_rows
from jquant.ops.experts import Activation, ClampedSwiGLU
from pallas_kernels import TILE_N

TOKENS, ROUTINGS = (1, 16, 128, 4096), ("uniform", "skewed")


class Layer(NamedTuple):
    experts: int
    chosen: int
    hidden: int
    width: int
    variant: str
    activation: Activation = "silu"
    has_biases: bool = False


LAYERS = {
    "Qwen3-30B-A3B": Layer(128, 8, 2048, 768, "4-bit"),
    "Qwen3.5-35B-A3B": Layer(256, 8, 2048, 512, "FP8"),
    "gpt-oss-20b": Layer(32, 4, 2880, 2880, "MXFP4", ClampedSwiGLU(), has_biases=True),
    "Mixtral": Layer(8, 2, 4096, 14336, "4-bit"),
}
GRANITE_1B = Layer(32, 8, 1024, 512, "4-bit")


class Stack:
    """Row i of expert e is row ``(i + 64 e) % DISTINCT`` of one small random weight."""

    def __init__(self, layer: Layer, n: int, k: int) -> None:
        rows, self.exact = random_rows(VARIANTS[layer.variant], k)
        self.rows = (np.arange(n) + TILE_N * np.arange(layer.experts)[:, None]) % DISTINCT
        self.packed = jax.tree.map(lambda tiles: tiles[self.rows[:, ::TILE_N] // TILE_N], rows)

    def dense(self, dtype: str) -> jax.Array:
        return jnp.asarray(self.exact.astype(jnp.dtype(dtype)))[self.rows]

    def times(self, x: np.ndarray, experts: np.ndarray) -> np.ndarray:
        """Each row of x times its expert, in float64."""
        return np.take_along_axis(x.astype(np.float64) @ self.exact.T, self.rows[experts], axis=1)


def stacks_of(layer: Layer) -> tuple[Stack, Stack]:
    return Stack(layer, 2 * layer.width, layer.hidden), Stack(layer, layer.hidden, layer.width)


def route(layer: Layer, tokens: int, routing: str, seed: int = 0) -> np.ndarray:
    """Distinct experts for each token. If skewed, the e-th expert is drawn with weight 1 / e."""
    scores = np.random.default_rng(seed).gumbel(size=(tokens, layer.experts))
    scores -= (routing == "skewed") * np.log1p(np.arange(layer.experts))
    return np.argsort(-scores)[:, : layer.chosen].astype(np.int32)


def routings(layer: Layer, tokens: int, routing: str) -> list[np.ndarray]:
    """One for each call of a round. With few tokens, the experts in use would else stay in L2."""
    return [route(layer, tokens, routing, seed) for seed in range(16 if tokens < 1024 else 3)]
