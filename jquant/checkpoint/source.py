"""Where a checkpoint's files are: a folder here, or a repository on the Hub."""

import abc
import contextlib
import io
import os
import pathlib
import re
from collections.abc import Collection, Sequence
from typing import Any

from jquant.checkpoint import atomic, limits, tensor_file
from jquant.checkpoint.names import GGUF, INDEX, WEIGHTS
from jquant.formats.messages import printable

SourceLike = str | os.PathLike[str]


class Source(abc.ABC):
    """A set of named files.

    Attributes:
        label: Its name in messages.
        identity: A string that no other source has, and that stays when its files change.
        names: Its files.
        chosen: The weights file or index that the user named, if any.
    """

    label: str
    identity: str
    names: Collection[str]
    chosen: str | None = None

    @abc.abstractmethod
    def fetch(self, name: str) -> pathlib.Path:
        """The file on this machine, downloaded if need be."""

    @abc.abstractmethod
    def version(self, names: Sequence[str]) -> Any:
        """A JSON value that changes whenever one of these files does. Nothing is downloaded."""

    def has(self, name: str) -> bool:
        """Whether a file exists, even in a subfolder that `names` does not cover."""
        return name in self.names

    def local(self, name: str) -> pathlib.Path | None:
        """The file on this machine; None if it has not been downloaded."""
        return self.fetch(name)

    def describe(self, name: str) -> str:
        """A file's name in messages."""
        return f"{self.label}/{printable(name)}"

    def read_lock(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which `jquant.save` does not change the files."""
        return contextlib.nullcontext()

    def read(self, name: str, limit: int) -> bytes:
        """A small file, of at most `limit` bytes."""
        path = self.fetch(name)
        limits.check_size(self.describe(name), path.stat().st_size, limit)
        return path.read_bytes()

    def header(self, name: str, stack: contextlib.ExitStack) -> tensor_file.Header:
        """Opens a weights file until `stack` closes, even if a save then replaces it."""
        stream = stack.enter_context(io.FileIO(self.fetch(name)))
        return tensor_file.read_header(stream, self.describe(name))

    def peek(self, name: str, stack: contextlib.ExitStack) -> tensor_file.Header:
        """As `header`, but downloads no weights, so the tensors' data may be unavailable."""
        return self.header(name, stack)


class Folder(Source):
    def __init__(self, path: pathlib.Path, chosen: str | None = None) -> None:
        self.path, self.chosen = path.absolute(), chosen
        self.label = str(path)
        self.identity = str(path.resolve() / (chosen or ""))

    @property
    def names(self) -> Collection[str]:  # type: ignore[override]
        return atomic.current_files(self.path).keys()

    def has(self, name: str) -> bool:
        return name in self.names if "/" not in name else os.path.lexists(self.path / name)

    def fetch(self, name: str) -> pathlib.Path:
        path = atomic.current_path(self.path, name)
        if not path.is_file():
            kind = "a broken link" if path.is_symlink() else "missing, or not a regular file"
            raise FileNotFoundError(f"{self.describe(name)} is {kind}.")
        return path

    def version(self, names: Sequence[str]) -> Any:
        # A copy can preserve a file's size and modification time, but not its change time.
        stats = [self.fetch(name).stat() for name in names]
        return [[s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in stats]

    def read_lock(self) -> contextlib.AbstractContextManager[Any]:
        return atomic.locked(self.path, shared=True)


def expand_home(path: SourceLike) -> pathlib.Path:
    """The path with ``~`` or ``~user`` replaced. A name that exists with the tilde stays."""
    expanded = pathlib.Path(os.path.expanduser(path))
    first = expanded.parts[0] if expanded.parts else ""
    if first.startswith("~") and os.fspath(path).startswith("~") and not os.path.lexists(first):
        raise FileNotFoundError(f"Cannot find {os.fspath(path)!r}: {first!r} is no user's home.")
    return expanded


def local_path(source: SourceLike) -> pathlib.Path | None:
    """The path that `source` names, or None if it is to be taken as a Hub id."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a Hub id or a path; got {type(source).__name__}.")
    if not os.fspath(source).strip():
        raise ValueError(f"source must be a Hub id or a path; got {source!r}.")
    path = expand_home(source)
    if path.exists():
        return path
    if path.is_symlink():
        raise FileNotFoundError(f"{path} is a broken link, or a loop of links.")
    is_id = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII)
    if is_id and not path.name.endswith((WEIGHTS, INDEX, ".bin", ".pt")):
        return None
    if path.suffix.lower() == GGUF:
        raise gguf_error(str(path))
    raise FileNotFoundError(
        f"No such file or folder: {os.fspath(source)!r}. Give a folder, a .safetensors file or a "
        "Hub id such as 'owner/name'."
    )


def open_local(path: pathlib.Path) -> Folder:
    if path.is_dir():
        return Folder(path)
    if path.suffix.lower() == GGUF:
        raise gguf_error(str(path))
    if not path.name.endswith((WEIGHTS, INDEX)):
        raise ValueError(
            f"{path} is not a .safetensors file. jquant reads only safetensors, and never opens a "
            "pickle: give a checkpoint's folder or its .safetensors file."
        )
    return Folder(path.parent, path.name)


def gguf_error(what: str) -> ValueError:
    return ValueError(
        f"{what}: GGUF is not supported. jquant reads only safetensors: look for the model's "
        "original repository, or for a GPTQ, AWQ or compressed-tensors version of it."
    )
