"""`Adapter`: the public face of a LoRA adapter."""

import dataclasses
import json
import math
import numbers
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp

from jquant import sampling
from jquant.adapters import peft
from jquant.adapters.peft import Factors
from jquant.adapters.targets import Targets, choose
from jquant.checkpoint.source import SourceLike
from jquant.models.inputs import check_size
from jquant.models.spec import ModelSpec


class _Model(Protocol):
    @property
    def config(self) -> ModelSpec: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Adapter:
    """A LoRA adapter: each of its modules computes ``W x + scale * b a x``.

    It is a pytree of float32 matrices, so `jax.grad` and optimizers take it as it is.

    Attributes:
        factors: ``a`` and ``b`` for each module, by its path in transformers' model.
    """

    factors: dict[str, Factors]
    _settings: str = dataclasses.field(metadata={"static": True})  # As JSON, which is hashable.

    @classmethod
    def create(
        cls,
        model: _Model,
        key: jax.Array | int,
        *,
        rank: int = 8,
        alpha: float = 16,
        targets: Targets = None,
        rslora: bool = False,
    ) -> Self:
        """An adapter that changes nothing yet: as in PEFT, `a` is random and `b` is zero.

        Args:
            model: The `LanguageModel` that it is for.
            key: A JAX key or a seed.
            rank: Of each product ``b a``.
            alpha: The scale is ``alpha / rank``, or with `rslora` ``alpha / sqrt(rank)``.
            targets: The ends of modules' paths, such as ``["q_proj", "v_proj"]``, or one regular
                expression. By default, every projection of the mixers and the dense MLPs.
        """
        if not isinstance(getattr(model, "config", None), ModelSpec):
            raise TypeError(f"model must be a LanguageModel; got {type(model).__name__}.")
        if not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
            raise ValueError(f"alpha must be a positive number; got {alpha!r}.")
        rank, chosen = check_size("rank", rank), choose(model.config, targets)
        key = sampling.key(key) if isinstance(key, int) else key
        factors = {}
        for (path, target), own in zip(
            chosen.items(), jax.random.split(key, len(chosen)), strict=True
        ):
            outputs, inputs = target.shape
            a = jax.random.uniform(own, (rank, inputs), jnp.float32, -1, 1) * inputs**-0.5
            factors[path] = Factors(a, jnp.zeros((outputs, rank), jnp.float32))
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else float(alpha),
            "use_rslora": bool(rslora),
            "target_modules": _target_modules(model.config, list(chosen)),
        }
        return cls(factors, json.dumps(settings))

    @classmethod
    def load(cls, source: SourceLike, *, revision: str | None = None) -> Self:
        """Reads PEFT's files from a folder or a Hub id."""
        factors, settings = peft.read(source, revision)
        return cls(factors, json.dumps(settings))

    def save(self, folder: SourceLike) -> None:
        """Writes PEFT's adapter_config.json and adapter_model.safetensors."""
        peft.write(folder, self.factors, self.settings)

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of what adapter_config.json holds."""
        return json.loads(self._settings)

    def __repr__(self) -> str:
        count = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(self))
        return f"Adapter({len(self.factors)} modules, {count:,} parameters)"


def _target_modules(spec: ModelSpec, paths: list[str]) -> list[str]:
    """Short names, unless PEFT would take those to mean more: other layers, towers or experts."""
    names = sorted({path.rpartition(".")[2] for path in paths})
    has_more = spec.naming.skipped or any(block.experts for block in spec.blocks)
    return names if not has_more and len(choose(spec, names)) == len(paths) else paths
