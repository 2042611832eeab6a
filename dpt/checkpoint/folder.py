"""A folder of numbered checkpoints. Only rank 0 uses it, or a survivor in its place.

A run is a line of checkpoints, each trained on from the one before, and goes by the number of its
first. A save deletes only checkpoints that its own state was trained on from.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from dpt.checkpoint.file import VERSION, SavedFile, save_as_version
from dpt.checkpoint.index import DamagedFileError
from dpt.checkpoint.lock import WriteLock
from dpt.checkpoint.messages import warn
from dpt.checkpoint.parts import Outline, Parts, require_checkpoint
from dpt.files import UNFINISHED

_NAME = re.compile(r"checkpoint-(\d+)\.safetensors")


class History(NamedTuple):
    run: int | None
    """0 for the checkpoints of version 1, and None for one that was given another number."""
    is_trained: bool
    epoch: float | None

    def is_ahead_of(self, epoch: float | None) -> bool:
        return self.epoch is not None and epoch is not None and self.epoch > epoch


class Folder:
    def __init__(self, path: Path, keep: int | None, parts: Parts) -> None:
        self._path, self._keep, self._parts = path, keep, parts
        self.aside = path / "set-aside.safetensors"
        self.head: History | None = None
        """Of the checkpoint that was last saved or restored."""
        self._is_own: dict[Path, bool | None] = {}
        """The files that this run knows of. None until one from before a restore has been read."""
        self._resumed_from: History | None = None
        self._lock: WriteLock | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def claim(self) -> None:
        """Raises OSError if another job writes here. From now on, any other is refused."""
        self._lock = WriteLock.on(self._path)
        self._lock.hold()

    @property
    def is_claimed(self) -> bool:
        return self._lock is not None

    def is_taken(self) -> bool:
        """Whether another job writes here."""
        return WriteLock.on(self._path).is_taken()

    def take_over(self) -> None:
        """From a lost rank 0, whose checkpoints are the newest here."""
        self.claim()
        if file := self.newest():
            with file:
                self.resume(file)

    def would_go_back(self, contents: Any, has_trained: bool) -> bool:
        """Whether `contents` would hide the work of another run, with nothing newer to offer."""
        if (other := self._other_runs_newest()) is None or (has_trained and self.head is None):
            return False
        if (history := self._read_history(other, None)) is None:
            return not has_trained
        if has_trained:
            return history.is_ahead_of(self._parts.saved_epoch(contents))
        return history.is_trained

    def set_aside(self, contents: Any) -> Path:
        self.claim()
        self._write(contents, self.aside)
        warn(
            f"{self._path} holds later training than this run's, so its state was saved as "
            f"{self.aside.name}, which no other run restores. To resume, call restore() before "
            "save(). To start afresh, use another folder."
        )
        return self.aside

    def add(self, contents: Any, has_trained: bool, outline: Outline, steps: int | None) -> Path:
        """`has_trained` says whether it has since `head`, or at all if there is none."""
        self.claim()
        earlier, head = self._newest_first(), self.head
        number = earlier[0][0] + 1 if earlier else 1
        epoch, other = self._parts.saved_epoch(contents), self._other_runs_newest()
        went_back = head is not None and head.is_ahead_of(epoch)
        run = number if head is None or head.run is None or other or went_back else head.run
        history = History(min(run, number), has_trained or bool(head and head.is_trained), epoch)
        record = {"run": history.run, "number": number, "trained": history.is_trained}
        if steps is not None:
            record["steps"] = steps
        path = self._path / f"checkpoint-{number:06}.safetensors"
        self._write(contents | {"history": record}, path)
        if went_back:
            self._is_own = dict.fromkeys(self._is_own, False)
        self.head, self._is_own[path] = history, True
        if self._keep is not None:
            for old in [x for _, x in earlier if self._may_delete(x, outline)][self._keep - 1 :]:
                old.unlink(missing_ok=True)
                del self._is_own[old]
        if other or went_back:
            reason = "its count of epochs has gone back" if went_back else "it did not resume"
            warn(
                f"This save begins a new run in {self._path}, since {reason}. The earlier "
                "checkpoints stay, but restore() will now take this run's."
            )
        return path

    def newest(self) -> SavedFile | None:
        """The last whole checkpoint, open. Only a damaged one is passed over."""
        self._warn_if_unwritable()
        damage: list[str] = []
        for _, path in self._newest_first():
            try:
                file = verified(path)
            except DamagedFileError as error:
                damage.append(str(error))
                continue
            except FileNotFoundError:
                if path.is_symlink():
                    raise
                return self.newest()  # the job that writes here has saved since
            with contextlib.ExitStack() as stack:
                stack.enter_context(file)
                for reason in damage:
                    warn(f"Skipped a checkpoint, and went back to {path.name}. {reason}")
                stack.pop_all()
            return file
        if damage:
            raise DamagedFileError(
                f"No checkpoint in {self._path} is whole. To start afresh, move them away.\n"
                + "\n".join(damage)
            )
        return None

    def resume(self, file: SavedFile) -> None:
        """Take note that the state is now that of `file`."""
        path = file.path
        self.head = self._resumed_from = head = self._history(path, file.skim())
        files = self._newest_first()
        self._is_own = {x: None if n < _number(path) else False for n, x in files}
        self._is_own[path] = head.run is not None
        first = _number(path) if head.run is None else head.run
        if older := next((x for number, x in files if number < first), None):
            history = self._read_history(older, self._parts.outline())
            if history and history.is_trained:
                epoch = "" if history.epoch is None else f", at epoch {history.epoch:g}"
                warn(
                    f"Restored {path.name}, whose run did not go on from {older.name}{epoch}. To "
                    f"resume that one, move the later files out of {self._path}; if it is no "
                    "longer needed, delete it and those before it."
                )

    def _write(self, contents: Any, path: Path) -> None:
        for pattern in ("checkpoint-*.safetensors", self.aside.name):
            for draft in list(self._path.glob(f"{UNFINISHED}*/{pattern}")):
                shutil.rmtree(draft.parent, ignore_errors=True)  # a killed job left it
        save_as_version(VERSION, contents, path)

    def _newest_first(self) -> list[tuple[int, Path]]:
        paths = self._path.iterdir() if self._path.exists() else ()
        return sorted(((_number(x), x) for x in paths if _NAME.fullmatch(x.name)), reverse=True)

    def _other_runs_newest(self) -> Path | None:
        """The newest checkpoint, if this run has neither written it nor seen it at a restore."""
        return next((x for _, x in self._newest_first()[:1] if x not in self._is_own), None)

    def _may_delete(self, path: Path, outline: Outline) -> bool:
        """Any other file does not count as a checkpoint that is kept, either."""
        if self._is_own.get(path, False) is None and (resumed := self._resumed_from):
            history = self._read_history(path, outline)
            self._is_own[path] = (
                history is not None
                and history.run is not None
                and history.run == resumed.run
                and not history.is_ahead_of(resumed.epoch)
            )
        return bool(self._is_own.get(path))

    def _read_history(self, path: Path, outline: Outline | None) -> History | None:
        """None unless it is a whole checkpoint, which fits any `outline`."""
        try:
            with verified(path) as file:
                contents = file.skim()
                (outline.require_fit if outline else require_checkpoint)(contents)
                return self._history(path, contents)
        except (OSError, ValueError):
            return None

    def _history(self, path: Path, contents: Any) -> History:
        number = _number(path)
        record = contents.get("history", {"run": 0, "number": number, "trained": True})
        run = record["run"] if record["number"] == number else None
        return History(run, record["trained"], self._parts.saved_epoch(contents))

    def _warn_if_unwritable(self) -> None:
        """Now, and not after the hours of work that come before the first save."""
        nearest = next(x for x in (self._path, *self._path.parents) if x.exists())
        if not os.access(nearest, os.W_OK):
            warn(f"{nearest} is not writable, so saving a checkpoint there will fail.")


def verified(path: Path) -> SavedFile:
    """The file, open. What is read from it later is what was verified, even if it is replaced."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(SavedFile(path))
        file.verify()
        stack.pop_all()
    return file


def _number(path: Path) -> int:
    return int(path.stem.removeprefix("checkpoint-"))
