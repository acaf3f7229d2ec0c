"""Random layers of experts, and what they compute in float64 NumPy."""

import dataclasses

import jax
import numpy as np

from jquant.array import concatenate, stack
from jquant.ops.experts import ClampedSwiGLU
from tests.support.floats import random_floats
from tests.support.machine_code import abstract_weight
from tests.support.weights import random_activations, random_weight

CLAMPED = ClampedSwiGLU(limit=1.0)  # Low enough to be reached.


def random_stack(experts, n, k, encoding="int", seed=0, **options):
    """A quantized stack, and its exact values. With an `order`, each expert has its own."""
    seeds = range(100 * seed, 100 * seed + experts)
    if encoding == "int":
        weights = [random_weight(n, k, seed=seed, **options) for seed in seeds]
    else:
        weights = [random_floats(n, k, encoding, seed=seed, **options) for seed in seeds]
    return stack([w.pack() for w in weights]), np.stack([w.exact() for w in weights])


def abstract_stack(experts, n, k):
    weight = abstract_weight(n, k)
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((experts, *a.shape), a.dtype), weight)


def exact_ragged_dot(x, exact, sizes):
    y, start = np.zeros((len(x), exact.shape[1])), 0
    for weight, size in zip(exact, sizes, strict=True):
        y[start : start + size] = x[start : start + size].astype("f8") @ weight.T
        start += size
    return y


def exact_activation(activation, gate, up):
    if isinstance(activation, ClampedSwiGLU):
        gate, up = np.minimum(gate, activation.limit), up.clip(-activation.limit, activation.limit)
        return (up + 1) * gate / (1 + np.exp(-activation.alpha * gate))
    if activation == "gelu":
        return up * gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
    return up * gate / (1 + np.exp(-gate))


def exact_moe(x, gate_up, down, ids, weights, activation="silu", gate_up_bias=None, down_bias=None):
    """Expert by expert. An id that is no expert's adds nothing."""
    y = np.zeros(x.shape)
    for e in range(len(down)):
        tokens, choices = np.nonzero(ids == e)
        both = x[tokens].astype("f8") @ gate_up[e].T
        both = both if gate_up_bias is None else both + gate_up_bias[e]
        out = exact_activation(activation, *np.split(both, 2, axis=1)) @ down[e].T
        out = out if down_bias is None else out + down_bias[e]
        np.add.at(y, tokens, weights[tokens, choices, None] * out)
    return y


def routed_tokens(tokens, hidden, experts, chosen=2, dtype="float32", seed=0):
    """x, expert_ids and expert_weights."""
    rng = np.random.default_rng(seed)
    ids = rng.random((tokens, experts)).argsort()[:, :chosen].astype(np.int32)
    x = random_activations(tokens, hidden, dtype=dtype, seed=seed)
    return x, ids, rng.uniform(0.1, 1, ids.shape).astype(np.float32)


@dataclasses.dataclass
class Layer:
    """Quantized stacks, the exact values of gate_up and down, and biases by their keywords."""

    gate: object
    up: object
    down: object
    exact: tuple
    biases: dict

    @classmethod
    def random(cls, experts, hidden, width, **options):
        shapes = (width, hidden), (width, hidden), (hidden, width)
        made = [random_stack(experts, *shape, seed=i, **options) for i, shape in enumerate(shapes)]
        stacks, (gate, up, down) = zip(*made, strict=True)
        biases = {
            "gate_up_bias": random_activations(experts, 2 * width),
            "down_bias": random_activations(experts, hidden),
        }
        return cls(*stacks, (np.concatenate([gate, up], axis=1), down), biases)

    def joined(self):
        """Gate and up as one stack, and down."""
        return concatenate([self.gate, self.up]), self.down

    def dense(self):
        """Gate, up and down in float32."""
        return [w.astype("f4") for w in (*np.split(self.exact[0], 2, axis=1), self.exact[1])]


def assert_is_gradient(gradients, loss, arguments):
    """Compares each gradient, along a random direction, with the float64 `loss`'s differences."""
    leaves, tree = jax.tree.flatten(jax.tree.map(np.float64, arguments))
    for i, gradient in enumerate(jax.tree.leaves(gradients)):
        step = 1e-6 * np.random.default_rng(i).standard_normal(gradient.shape)
        ahead, behind = (
            loss(*tree.unflatten([*leaves[:i], leaves[i] + sign * step, *leaves[i + 1 :]]))
            for sign in (1, -1)
        )
        terms = np.asarray(gradient) * step
        assert abs(terms.sum() - (ahead - behind) / 2) < 2e-5 * np.linalg.norm(terms), i
