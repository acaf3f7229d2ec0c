"""Changing a folder's files all at once.

New files are written to a hidden scratch folder. Renaming that to ``.jquant-pending`` commits the
change; the files are then moved into place. If the process dies in between, `current_files` still
finds the new set whole, and the next change finishes the job. The folder itself is never replaced,
so it may be a mount point or the working directory, and other files in it are left alone.
"""

import contextlib
import json
import os
import pathlib
import shutil
import sys
import uuid
from collections.abc import Callable, Collection, Iterator

_SCRATCH, _PENDING, _REMOVALS = ".jquant-scratch-", ".jquant-pending", ".removals.json"


@contextlib.contextmanager
def locked(folder: pathlib.Path, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Takes an advisory lock on a folder. Yields False if it could not, as on Windows."""
    with contextlib.ExitStack() as stack:
        held = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
                fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
                held = True
        yield held


@contextlib.contextmanager
def scratch(parent: pathlib.Path) -> Iterator[pathlib.Path]:
    """A new hidden folder in `parent`. Removes any that a killed process left there."""
    folder = parent / f"{_SCRATCH}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        with locked(parent):
            for other in parent.glob(f"{_SCRATCH}*"):
                with locked(other, wait=False) as abandoned:
                    if abandoned:
                        shutil.rmtree(other, ignore_errors=True)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir()
            stack.enter_context(locked(folder, shared=True))
        yield folder


@contextlib.contextmanager
def replacing(
    folder: pathlib.Path, obsolete: Callable[[], Collection[str]]
) -> Iterator[pathlib.Path]:
    """Yields a scratch folder, then moves its files into `folder` and removes the `obsolete`."""
    is_new = not folder.exists()
    if is_new:
        folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch(folder.parent if is_new else folder) as staged:
        yield staged
        for path in staged.iterdir():
            _flush(path)
        if is_new and not folder.exists():
            _flush(staged)
            staged.rename(folder)
            return
        with locked(folder):
            _finish(folder)
            for path in staged.iterdir():
                if (folder / path.name).is_dir():
                    raise IsADirectoryError(f"Cannot write {folder / path.name}: it is a folder.")
            removals = [name for name in obsolete() if not (staged / name).exists()]
            (staged / _REMOVALS).write_text(json.dumps(removals))
            _flush(staged / _REMOVALS)
            _flush(staged)
            staged.rename(folder / _PENDING)
            _flush(folder)
            _finish(folder)


def current_files(folder: pathlib.Path) -> dict[str, pathlib.Path]:
    """Where each file of `folder` is, counting a committed change as done."""
    with os.scandir(folder) as entries:
        files = {entry.name: folder / entry.name for entry in entries if not entry.is_dir()}
    moving, removals = _pending(folder)
    return {name: path for name, path in files.items() if name not in removals} | moving


def _pending(folder: pathlib.Path) -> tuple[dict[str, pathlib.Path], list[str]]:
    """The files that a committed change has yet to move in, and the names that it removes."""
    record = folder / _PENDING / _REMOVALS
    if not record.is_file():
        return {}, []
    moving = {path.name: path for path in record.parent.iterdir() if path != record}
    return moving, [
        name for name in json.loads(record.read_text()) if name == os.path.basename(name)
    ]


def _finish(folder: pathlib.Path) -> None:
    """Completes a committed change.

    The old weights go first and the new ones come last, so that a tool which knows nothing of the
    pending folder may find no weights, but never one checkpoint's under the other's settings.
    """
    moving, removals = _pending(folder)
    for name in [*removals, *(name for name in moving if ".safetensors" in name)]:
        (folder / name).unlink(missing_ok=True)
    for name in sorted(moving, key=lambda name: (".safetensors" in name, name.endswith(".json"))):
        moving[name].replace(folder / name)
    shutil.rmtree(folder / _PENDING, ignore_errors=True)


def _flush(path: pathlib.Path) -> None:
    """Waits until a file, or a folder's list of files, is on the disk."""
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
