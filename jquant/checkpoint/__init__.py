"""Finding, loading, saving and caching checkpoints."""

from jquant.checkpoint.container import Checkpoint
from jquant.checkpoint.destination import check_destination, check_output
from jquant.checkpoint.reader import Reader, cache_path, load
from jquant.checkpoint.writer import save

__all__ = [
    "Checkpoint",
    "Reader",
    "cache_path",
    "check_destination",
    "check_output",
    "load",
    "save",
]
