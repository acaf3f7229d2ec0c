"""Checks on where a checkpoint is to be saved, which need none of its weights."""

import errno
import os
import pathlib

from jquant.checkpoint import atomic, ownership
from jquant.checkpoint.names import CONFIG
from jquant.checkpoint.reader import Reader
from jquant.checkpoint.source import Folder, SourceLike, expand_home
from jquant.formats import registry
from jquant.formats.messages import listed


def check_destination(folder: SourceLike, format: str) -> pathlib.Path:
    """Checks the format's name, and that the folder can be written. Returns its real path."""
    if not isinstance(format, str) or format.lower() not in registry.FORMATS:
        raise ValueError(f"format must be one of {', '.join(registry.FORMATS)}; got {format!r}.")
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path; got {type(folder).__name__}.")
    if not os.fspath(folder):
        raise ValueError("folder is an empty string: give '.' for the working directory.")
    path = pathlib.Path(os.path.realpath(expand_home(folder)))
    existing = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    if existing.is_symlink():  # realpath has followed every link that leads anywhere.
        raise OSError(errno.ELOOP, f"Cannot save to {folder}: {existing} is a loop of links.")
    if not existing.is_dir():
        raise NotADirectoryError(f"Cannot save to {folder}: {existing} is a file, not a folder.")
    if not os.access(existing, os.W_OK):
        raise PermissionError(f"Cannot save to {folder}: {existing} is not writable.")
    return path


def check_output(
    source: SourceLike,
    folder: SourceLike,
    format: str,
    *,
    revision: str | None = None,
    in_place: bool = False,
) -> None:
    """Refuses now what saving a model made from `source` would refuse after all the work.

    It also refuses a folder that holds the source's own files, under any name or link, unless
    `in_place` is set and the source is that very folder. No weights are read or downloaded.
    """
    path = check_destination(folder, format)
    if not path.is_dir() or not (present := atomic.current_files(path)):
        return
    reader = Reader(source, revision=revision)
    files = reader.local_files()
    if in_place:  # Replacing a file changes nothing for its hard links, only for symbolic ones.
        is_same = isinstance(reader.source, Folder) and reader.source.path.samefile(path)
        files = [] if is_same else [file for file in files if file.is_symlink()]
    identities = set(map(_identity, files))
    if shared := [
        n for n, file in present.items() if file.exists() and _identity(file) in identities
    ]:
        raise ValueError(
            f"{folder} holds the {'source' if reader.format else 'dense'} model, which would be "
            f"lost: {reader.source.label} reads its {listed(sorted(shared))}. Choose another "
            "folder."
        )
    new = ownership.Incoming(reader.config, {**reader.files, CONFIG: b""}, settings=None)
    with atomic.locked(path, shared=True):
        ownership.replaced_files(path, new)


def _identity(path: pathlib.Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
