"""Where a multimodal model keeps its text model: in transformers, and in Gemma 3's files."""

from jquant.formats.survey import HEAD

TEXT_PREFIX = "model.language_model."
# The starts of paths that transformers renames when it loads a wrapper such as Gemma 3's.
_RENAMED = {"language_model.model.": TEXT_PREFIX, f"language_model.{HEAD}": HEAD}


def as_loaded(path: str) -> str:
    """A path in a file, as it is in transformers' model."""
    for stored, loaded in _RENAMED.items():
        if path.startswith(stored):
            return loaded + path.removeprefix(stored)
    return path
