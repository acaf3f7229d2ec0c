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

from jquant.checkpoint.names import TEMPLATES, is_plain, is_template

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
    folder: pathlib.Path, obsolete: Callable[[Collection[str]], Collection[str]]
) -> Iterator[pathlib.Path]:
    """Yields a scratch folder, then moves its files into `folder`.

    `obsolete` is called with the new files' names while the folder is locked. It returns the names
    to remove, or raises to call the change off.
    """
    is_new = not folder.exists()
    if is_new:
        folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch(folder.parent if is_new else folder) as staged:
        yield staged
        for path in staged.rglob("*"):
            _flush(path)
        if is_new and not folder.exists():
            _flush(staged)
            staged.rename(folder)
            return
        with locked(folder):
            _finish(folder)
            new = _files(staged)
            for name in new:
                path = folder / name
                if path.is_dir():
                    raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
                if path.parent.is_file():
                    raise NotADirectoryError(f"Cannot write {path}: {path.parent} is a file.")
            removals = [name for name in obsolete(new) if name not in new]
            (staged / _REMOVALS).write_text(json.dumps(removals))
            _flush(staged / _REMOVALS)
            _flush(staged)
            staged.rename(folder / _PENDING)
            _flush(folder)
            _finish(folder)


def current_files(folder: pathlib.Path) -> dict[str, pathlib.Path]:
    """Where each file of `folder` is, counting a committed change as done."""
    moving, removals = _pending(folder)
    return {name: path for name, path in _files(folder).items() if name not in removals} | moving


def current_path(folder: pathlib.Path, name: str) -> pathlib.Path:
    """Where one of the `current_files` is, without listing them all."""
    moving = folder / _PENDING / name
    return (
        moving if (folder / _PENDING / _REMOVALS).is_file() and moving.exists() else folder / name
    )


def _files(folder: pathlib.Path) -> dict[str, pathlib.Path]:
    """The files in a folder, and its chat templates."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if not os.path.isdir(entry)]
    if (folder / TEMPLATES).is_dir():
        inner = (f"{TEMPLATES}/{name}" for name in os.listdir(folder / TEMPLATES))
        names += (name for name in inner if is_template(name) and not (folder / name).is_dir())
    return {name: folder / name for name in names}


def _pending(folder: pathlib.Path) -> tuple[dict[str, pathlib.Path], set[str]]:
    """The files that a committed change has yet to move in, and the names that it removes."""
    record = folder / _PENDING / _REMOVALS
    if not record.is_file():
        return {}, set()
    moving = {name: path for name, path in _files(record.parent).items() if path != record}
    return moving, set(filter(is_plain, json.loads(record.read_text())))


def _finish(folder: pathlib.Path) -> None:
    """Completes a committed change.

    The old weights go first and the new ones come last, so that a tool which knows nothing of the
    pending folder may find no weights, but never one checkpoint's under the other's settings.
    """
    moving, removals = _pending(folder)
    templates, changes_templates = folder / TEMPLATES, any(map(is_template, (*moving, *removals)))
    if changes_templates and templates.is_symlink():
        templates.unlink()  # What it points to is not this folder's to change.
    for name in [*removals, *(name for name in moving if ".safetensors" in name)]:
        (folder / name).unlink(missing_ok=True)
    for name in sorted(moving, key=lambda name: (".safetensors" in name, name.endswith(".json"))):
        (folder / name).parent.mkdir(exist_ok=True)
        moving[name].replace(folder / name)
    if changes_templates:
        with contextlib.suppress(OSError):  # It is not empty.
            templates.rmdir()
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
