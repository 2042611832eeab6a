"""Writes files so that a crash, or a second writer, never leaves half of one."""

import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

UNFINISHED = ".unfinished-"
"""How the names of the folders in which files are written begin. A kill leaves one behind."""

is_dry_run = False
"""Nothing is saved or restored, since a check's few steps must not replace a trained model."""


def write_atomically(path: Path, write: Callable[[Path], None]) -> None:
    """Have `write` fill a temporary file, and put that in the place of `path` once it is on disk.

    Missing folders are made. If anything fails, `path` stays as it was.
    """
    target = path.resolve()  # so that a symbolic link stays one
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot write {path}: it is a folder or a device, not a file.")
    try:
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        # A folder, since a library may make temporary files of its own beside the one it is given.
        with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=target.parent) as folder:
            draft = Path(folder, target.name)
            draft.touch()
            permissions = stat.S_IMODE(draft.stat().st_mode)  # as the umask allows
            write(draft)
            draft.chmod(permissions)
            _sync(draft)
            draft.replace(target)
        _sync(target.parent)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def save_atomically(path: Path, write: Callable[[Path], None]) -> None:
    """`write_atomically` for what a user saves, as opposed to what dpt caches."""
    if not is_dry_run:
        write_atomically(path, write)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
