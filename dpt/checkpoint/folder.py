"""A folder of numbered checkpoints. Only rank 0 uses it."""

import os
import re
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dpt.checkpoint.file import DamagedFileError, load, save
from dpt.files import UNFINISHED

_NAME = re.compile(r"checkpoint-(\d+)\.safetensors")


class Folder:
    def __init__(self, path: Path, keep: int | None, require_fit: Callable[[Any], None]) -> None:
        """`require_fit` raises ValueError for the contents of another model's checkpoint."""
        self._path, self._keep, self._require_fit = path, keep, require_fit
        self._is_usable: dict[Path, bool] = {}
        self.is_resumed = False
        """Until it is, the checkpoints that were there are another run's work, and must stay."""

    def add(self, contents: Any) -> Path:
        for draft in list(self._path.glob(f"{UNFINISHED}*/checkpoint-*.safetensors")):
            shutil.rmtree(draft.parent, ignore_errors=True)  # a killed job left it
        earlier = self._newest_first()
        number = earlier[0][0] + 1 if earlier else 1
        path = self._path / f"checkpoint-{number:06}.safetensors"
        save(contents, path)
        self._is_usable[path] = True
        if self._keep is not None:
            usable = [old for _, old in earlier if self._could_restore(old)]
            for old in usable[self._keep - 1 :]:
                old.unlink(missing_ok=True)
                del self._is_usable[old]
        return path

    def newest(self) -> tuple[Path, Any] | None:
        """The last whole checkpoint and its contents. Only a damaged one is passed over."""
        self._warn_if_unwritable()
        damage: list[str] = []
        for _, path in self._newest_first():
            try:
                contents = load(path)
            except DamagedFileError as error:
                damage.append(str(error))
                self._is_usable[path] = False
                continue
            for reason in damage:
                message = f"Skipped a checkpoint, and went back to {path.name}. {reason}"
                warnings.warn(message, RuntimeWarning, stacklevel=4)
            return path, contents
        if damage:
            raise DamagedFileError(
                f"No checkpoint in {self._path} is whole. To start afresh, move them away.\n"
                + "\n".join(damage)
            )
        return None

    def _newest_first(self) -> list[tuple[int, Path]]:
        paths = self._path.iterdir() if self._path.exists() else ()
        numbered = ((int(found[1]), x) for x in paths if (found := _NAME.fullmatch(x.name)))
        return sorted(numbered, reverse=True)

    def _could_restore(self, path: Path) -> bool:
        """Any other file neither counts as a checkpoint that is kept, nor is ours to delete."""
        if path not in self._is_usable and self.is_resumed:
            try:
                self._require_fit(load(path))
                self._is_usable[path] = True
            except (OSError, ValueError):
                self._is_usable[path] = False
        return self._is_usable.get(path, False)

    def _warn_if_unwritable(self) -> None:
        """Now, and not after the hours of work that come before the first save."""
        nearest = next(x for x in (self._path, *self._path.parents) if x.exists())
        if not os.access(nearest, os.W_OK):
            message = f"{nearest} is not writable, so saving a checkpoint there will fail."
            warnings.warn(message, RuntimeWarning, stacklevel=5)
