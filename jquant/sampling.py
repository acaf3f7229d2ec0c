"""Drawing tokens from logits."""

from typing import Any, Literal, TypeAlias, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels import Implementation, as_keys, check_setting, sample_logits

PerRow: TypeAlias = ArrayLike | list[Any] | tuple[Any, ...]


@overload
def sample(
    logits: ArrayLike, seed: PerRow, *, return_logprobs: Literal[False] = False, **settings: Any
) -> jax.Array: ...


@overload
def sample(
    logits: ArrayLike, seed: PerRow, *, return_logprobs: Literal[True], **settings: Any
) -> tuple[jax.Array, jax.Array]: ...


def sample(  # type: ignore[misc]  # The overloads abbreviate the settings.
    logits: ArrayLike,
    seed: PerRow,
    *,
    step: PerRow = 0,
    temperature: PerRow = 1.0,
    top_k: PerRow = 0,
    top_p: PerRow = 1.0,
    min_p: PerRow = 0.0,
    return_logprobs: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Draws one token from each row of `logits`, exactly and reproducibly.

    The filters apply to ``softmax(logits / temperature)`` in the order top_k, top_p, min_p, each
    to what the one before kept, renormalised. Ties at a cut are all kept, and the largest logit
    always is.

    Each setting, `seed` and `step` is a scalar or has one value per row, and a new value never
    recompiles. A setting out of range raises ValueError if concrete, and is clamped if traced.

    Args:
        logits: ``[..., vocab]``, floating point; the arithmetic is float32.
        seed: An integer, an integer array or typed JAX keys. With one seed per row, a token depends
            on that row's logits, settings, seed and step alone. Rows that share a seed by
            broadcasting get independent streams. All 64 bits of a Python or NumPy integer count;
            to pass them through your own `jax.jit`, use `key`.
        step: The position in the seed's stream, such as the index of the token being generated.
        temperature: 0 takes the first largest logit.
        top_k: Keeps a token if fewer than this many have a strictly larger logit. 0 is off.
        top_p: Keeps a token if those with a strictly larger logit hold less than this. 1 is off.
        min_p: Keeps a token if its probability is at least this times the largest. 0 is off.
        return_logprobs: Also return each token's float32 log-probability under the filtered
            distribution. It can be differentiated, the kept set being held fixed.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        int32 token ids ``[...]``, or ``(ids, logprobs)``. A row with a NaN, or with nothing above
        -inf, gives -1 and a log-probability of NaN. A row with +inf gives the first such token.
    """
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    return sample_logits(logits, seed, return_logprobs, implementation, step=step, **given)


def key(seeds: PerRow) -> jax.Array:
    """64-bit seeds as typed JAX keys of the same shape, which cross a `jax.jit` boundary whole.

    ``sample(logits, key(seeds))`` gives the tokens of ``sample(logits, seeds)``.
    """
    return as_keys(seeds)


def check_settings(
    *, temperature: PerRow = 1.0, top_k: PerRow = 0, top_p: PerRow = 1.0, min_p: PerRow = 0.0
) -> dict[str, jax.Array | np.ndarray]:
    """Raises as `sample` would for these settings. Call it before a `jax.jit` hides their values.

    Returns:
        The four settings by name. Python and NumPy values become float32 or int32 arrays, so that
        ``temperature=1`` and ``temperature=0.7`` share one compiled program.
    """
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    return {name: check_setting(name, value) for name, value in given.items()}
