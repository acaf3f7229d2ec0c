"""Finds the family that reads a config.json: a file in `architectures`, or one that a user added.

A family's file is named for its `model_type`. It defines `CLASS`, the name of its causal model in
transformers; `DEFAULTS`, what transformers assumes for absent keys; and ``spec(config)``. A
multimodal family also defines `WRAPPER`, and then reads its `_text` form too.
"""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jquant.models import architectures
from jquant.models.architectures import llama
from jquant.models.config import Config
from jquant.models.naming import Naming
from jquant.models.spec import ModelSpec


class Family(NamedTuple):
    """`wrapper` has the prefixes of a multimodal checkpoint, and the tensors that it skips."""

    spec: Callable[[Config], ModelSpec]
    architecture: str
    defaults: Mapping[str, Any]
    wrapper: Naming | None = None


def _built_in() -> dict[str, Family]:
    families = {}
    for _, name, _ in pkgutil.iter_modules(architectures.__path__):
        file = importlib.import_module(f"{architectures.__name__}.{name}")
        families[name] = Family(
            file.spec, file.CLASS, file.DEFAULTS, getattr(file, "WRAPPER", None)
        )
        if families[name].wrapper is not None:
            families[f"{name}_text"] = families[name]
    return families


FAMILIES = _built_in()
_BUILT_IN = frozenset(FAMILIES)


def register_family(
    model_type: str,
    spec: Callable[[Config], ModelSpec],
    *,
    architecture: str,
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """Lets `LanguageModel` open checkpoints of another family, for the rest of the process.

    Args:
        model_type: As in their config.json. Registering it again replaces it.
        spec: From that config to the model's description: see "Add a family" in the docs.
        architecture: Their class in transformers, such as ``"ArceeForCausalLM"``.
        defaults: Values for keys that a config leaves out, beside Llama's.
    """
    if not (isinstance(model_type, str) and isinstance(architecture, str) and callable(spec)):
        raise TypeError(
            "register_family takes a model_type, a function of a config, and an architecture's "
            f"name; got {model_type!r}, {spec!r} and {architecture!r}."
        )
    if model_type in _BUILT_IN:
        raise ValueError(f"The family {model_type!r} is built in, and cannot be replaced.")
    FAMILIES[model_type] = Family(spec, architecture, {**llama.DEFAULTS, **(defaults or {})})


def read_spec(stored: Mapping[str, Any] | None) -> ModelSpec:
    """The architecture that config.json describes; ValueError if it cannot be run faithfully."""
    if not stored:
        raise ValueError("A language model needs its config.json, and this checkpoint has none.")
    name = _model_type(stored)
    family, config = FAMILIES[name], Config(stored)
    is_wrapped = family.wrapper is not None and "text_config" in config
    config = _text_config(config) if is_wrapped else config
    spec = family.spec(Config({**family.defaults, **config, "model_type": name}))
    if not isinstance(spec, ModelSpec):
        raise TypeError(f"The family {name!r} must give a ModelSpec; got {type(spec).__name__}.")
    if family.wrapper is None:
        return spec
    start, skipped = family.wrapper if is_wrapped else spec.naming, family.wrapper.skipped
    naming = dataclasses.replace(
        spec.naming, prefix=start.prefix, head=start.head, skipped=spec.naming.skipped + skipped
    )
    return dataclasses.replace(spec, naming=naming)


def untied(stored: Mapping[str, Any]) -> dict[str, Any]:
    """config.json for a model whose head is not its embedding."""
    config = {**stored, "tie_word_embeddings": False}
    if isinstance(text := stored.get("text_config"), Mapping):
        config["text_config"] = untied(text)
    return config


def _model_type(stored: Mapping[str, Any]) -> str:
    """As in transformers, model_type decides. The class only shows that there is no other head."""
    model_type, classes = stored.get("model_type"), stored.get("architectures") or []
    classes = classes if isinstance(classes, list) else [classes]
    # In lower case, since early conversions spell it "LLaMAForCausalLM".
    known = {
        family.architecture.replace("ForCausalLM", ending).lower(): name
        for name, family in FAMILIES.items()
        for ending in ("ForCausalLM", "Model")
        + ("TextModel", "ForConditionalGeneration") * (family.wrapper is not None)
    }
    named = [known[str(c).lower()] for c in classes if str(c).lower() in known]
    name = named[0] if named and model_type is None else model_type
    if isinstance(name, str) and name in FAMILIES and (named or not classes):
        return name
    supported = ", ".join(f"{name} ({family.architecture})" for name, family in FAMILIES.items())
    raise ValueError(
        f"config.json has model_type {model_type!r} and architectures {classes}, which is not "
        f"implemented. Supported: {supported}. jquant.load opens the tensors of any architecture."
    )


def _text_config(wrapper: Config) -> Config:
    """The dtype and the tying may stand in either place."""
    text, tie = wrapper.section("text_config"), "tie_word_embeddings"
    outer = {key: wrapper[key] for key in ("dtype", "torch_dtype", tie) if key in wrapper}
    return Config(outer | text | ({tie: True} if wrapper.flag(tie) else {}))
