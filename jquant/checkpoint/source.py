"""Where a checkpoint's files are: a folder here, or a repository on the Hub."""

import abc
import contextlib
import os
import pathlib
import re
from collections.abc import Collection, Sequence
from typing import Any

from jquant.checkpoint import atomic, limits
from jquant.checkpoint.tensor_file import Bytes, LocalBytes

WEIGHTS, INDEX = ".safetensors", ".safetensors.index.json"
OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".gguf", ".h5", ".msgpack", ".onnx")

SourceLike = str | os.PathLike[str]


class Source(abc.ABC):
    """A set of named files.

    Attributes:
        label: What messages call the source.
        identity: What tells it from other sources, whatever its files hold.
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
        return name in self.names

    def describe(self, name: str) -> str:
        """What messages call a file."""
        return f"{self.label}/{name}"

    def steady(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which `jquant.save` does not change the files."""
        return contextlib.nullcontext()

    def read(self, name: str, limit: int) -> bytes:
        """A small file, of at most `limit` bytes."""
        path = self.fetch(name)
        limits.check_size(self.describe(name), path.stat().st_size, limit)
        return path.read_bytes()

    def open(self, names: Sequence[str], headers_only: bool) -> list[Bytes]:
        """Opens weights files. With `headers_only`, they need not be downloaded."""
        with contextlib.ExitStack() as on_error:
            files: list[Bytes] = []
            for name in names:
                files.append(LocalBytes(self.fetch(name), self.describe(name)))
                on_error.callback(files[-1].close)
            on_error.pop_all()
        return files


class Folder(Source):
    def __init__(self, path: pathlib.Path, chosen: str | None = None) -> None:
        self._path, self.chosen = path.absolute(), chosen
        self.label = str(path)
        self.identity = str(path.resolve() / (chosen or ""))

    @property
    def names(self) -> Collection[str]:  # type: ignore[override]
        return atomic.current_files(self._path).keys()

    def has(self, name: str) -> bool:
        return name in self.names if "/" not in name else os.path.lexists(self._path / name)

    def fetch(self, name: str) -> pathlib.Path:
        path = atomic.current_files(self._path).get(name, self._path / name)
        if not path.is_file():
            kind = "a broken link" if path.is_symlink() else "missing, or not a regular file"
            raise FileNotFoundError(f"{self.describe(name)} is {kind}.")
        return path

    def version(self, names: Sequence[str]) -> Any:
        # A copy can preserve a file's size and modification time, but not its change time.
        stats = [self.fetch(name).stat() for name in names]
        return [[s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in stats]

    def steady(self) -> contextlib.AbstractContextManager[Any]:
        return atomic.locked(self._path, shared=True)


def local_path(source: SourceLike) -> pathlib.Path | None:
    """The path that `source` names, or None if it is to be taken as a Hub id."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a Hub id or a path; got {type(source).__name__}.")
    if not os.fspath(source).strip():
        raise ValueError(f"source must be a Hub id or a path; got {source!r}.")
    path = pathlib.Path(os.path.expanduser(source))
    if path.exists():
        return path
    is_id = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII)
    if is_id and not path.name.endswith((WEIGHTS, INDEX, ".bin", ".pt")):
        return None
    raise FileNotFoundError(
        f"No such file or folder: {os.fspath(source)!r}. Give a folder, a .safetensors file or a "
        "Hub id such as 'owner/name'."
    )


def open_local(path: pathlib.Path) -> Folder:
    if path.is_dir():
        return Folder(path)
    if not path.name.endswith((WEIGHTS, INDEX)):
        raise ValueError(
            f"{path} is not a .safetensors file. jquant reads only safetensors, and never opens a "
            "pickle: give a checkpoint's folder or its .safetensors file."
        )
    return Folder(path.parent, path.name)
