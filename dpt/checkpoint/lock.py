"""Keeps a second job from writing to a checkpoint folder.

The lock is the kernel's, so it ends with its process. The file only says whose it is. A process
that the holder started, as a script starts its job, takes the next lock of a chain.
"""

import contextlib
import errno
import fcntl
import json
import os
import socket
import sys
import time
import weakref
from pathlib import Path
from typing import Any

_PATIENCE_SECONDS = 2.0  # a killed process takes a moment to let go


class WriteLock:
    """This process's lock on a folder. It lasts as long as the object."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._level, self._descriptor = folder, 0, -1
        self._release: Any = None

    @staticmethod
    def on(folder: Path) -> "WriteLock":
        return _locks.setdefault(folder.resolve(), WriteLock(folder.resolve()))

    def hold(self) -> None:
        """Raises OSError if another job writes there. Where nothing can be locked, all may."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (other := self._other_writer()) is not None:
            if time.monotonic() > deadline:
                who = "process {pid} on {host} ({script}), since {since}" if other else "unnamed"
                raise OSError(
                    errno.EBUSY,
                    f"Another job saves its checkpoints in {self._folder}: {who.format(**other)}. "
                    "End that job, or give this one a folder of its own.",
                )
            time.sleep(0.05)

    def is_taken(self) -> bool:
        """By a job that `hold` would refuse this process for. It takes nothing."""
        with contextlib.suppress(OSError):
            path = self._path(0)
            return not self._release and _is_locked(path) and not _is_ancestor(_holder(path))
        return False

    def _other_writer(self) -> dict[str, Any] | None:
        with contextlib.suppress(OSError):  # if the folder is at fault, the save will say so
            if self._release and not _is_at(self._descriptor, self._path(self._level)):
                self._release()  # the folder has been deleted or moved
                self._release = None
            if not self._release and (other := self._take()) is not None:
                return other
            for path in self._folder.glob(".lock-*"):
                if (level := path.name.removeprefix(".lock-")).isdecimal() and (
                    int(level) > self._level and _is_locked(path)
                ):
                    return _holder(path)
        return None

    def _take(self) -> dict[str, Any] | None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._level = 0
        while True:
            path = self._path(self._level)
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if not _is_ancestor(other := _holder(path)):
                        return other
                    self._level += 1
                    continue
                except OSError:  # this file system has no locks
                    path.unlink()
                    raise
                if _is_at(descriptor, path):  # or else its holder has just removed it
                    stack.pop_all()
                    self._descriptor = descriptor
                    self._release = weakref.finalize(self, _remove, descriptor, path)
                    _sign(descriptor)
                    return None

    def _path(self, level: int) -> Path:
        return self._folder / (f".lock-{level}" if level else ".lock")

    def _disown(self) -> None:
        if self._release and self._release.detach():
            os.close(self._descriptor)
        self._release = None


_locks: weakref.WeakValueDictionary[Path, WriteLock] = weakref.WeakValueDictionary()


def _sign(descriptor: int) -> None:
    script, since = "".join(sys.argv[:1]) or "python", time.strftime("%Y-%m-%d %H:%M:%S")
    holder = {"pid": os.getpid(), "host": socket.gethostname(), "script": script, "since": since}
    os.ftruncate(descriptor, 0)
    os.write(descriptor, json.dumps(holder).encode())


def _holder(path: Path) -> dict[str, Any]:
    """Empty if the file does not say."""
    try:
        said = json.loads(path.read_bytes())
        return {key: said[key] for key in ("pid", "host", "script", "since")}
    except (OSError, ValueError, TypeError, KeyError):
        return {}


def _is_ancestor(holder: dict[str, Any]) -> bool:
    import psutil

    if holder.get("host") != socket.gethostname():
        return False
    return holder["pid"] in [parent.pid for parent in psutil.Process().parents()]


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _remove(descriptor: int, path: Path) -> None:
    with contextlib.suppress(OSError):
        if _is_at(descriptor, path):
            path.unlink()
    os.close(descriptor)


def _disown_all() -> None:
    """A forked child would keep the lock after its parent was killed."""
    for lock in list(_locks.values()):
        lock._disown()


os.register_at_fork(after_in_child=_disown_all)
