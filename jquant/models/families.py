"""Finds the file in `architectures` that reads a config.json.

A family's file is named for its `model_type`. It defines `CLASS`, the name of its causal model in
transformers; `DEFAULTS`, what transformers assumes for absent keys; and ``spec(config)``.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from jquant.models import architectures
from jquant.models.config import Config
from jquant.models.spec import ModelSpec

FAMILIES = {
    module.name: importlib.import_module(f"{architectures.__name__}.{module.name}")
    for module in pkgutil.iter_modules(architectures.__path__)
}
# With and without a head. In lower case, since early conversions spell it "LLaMAForCausalLM".
_CLASSES = {
    family.CLASS.replace("ForCausalLM", ending).lower(): name
    for name, family in FAMILIES.items()
    for ending in ("ForCausalLM", "Model")
}


def read_spec(stored: Mapping[str, Any] | None) -> ModelSpec:
    """The architecture that config.json describes; ValueError if it cannot be run faithfully."""
    if not stored:
        raise ValueError("A language model needs its config.json, and this checkpoint has none.")
    model_type, classes = stored.get("model_type"), stored.get("architectures") or []
    classes = classes if isinstance(classes, list) else [classes]
    named = [_CLASSES[str(c).lower()] for c in classes if str(c).lower() in _CLASSES]
    # As in transformers, model_type decides. The class only shows that the model has no other head.
    name = named[0] if named and model_type is None else model_type
    if isinstance(name, str) and name in FAMILIES and (named or not classes):
        family = FAMILIES[name]
        return family.spec(Config({**family.DEFAULTS, **stored, "model_type": name}))
    supported = ", ".join(f"{name} ({family.CLASS})" for name, family in FAMILIES.items())
    raise ValueError(
        f"config.json has model_type {model_type!r} and architectures {classes}, which is not "
        f"implemented. Supported: {supported}. jquant.load opens the tensors of any architecture."
    )
