"""Data sets of the files in a folder."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dpt.distributed import get_rank
from dpt.io import Dataset
from dpt.vision.reading import load_rgb

__all__ = ["DatasetFolder", "ImageFolder"]

_IMAGES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp"),
    *(".ppm", ".pgm", ".tif", ".tiff", ".webp"),
)
_OTHER_IMAGES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".jpe", ".pbm", ".tga", ".dng")
# What file managers, archivers and drives leave behind, apart from hidden names.
_STRAYS = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "@eadir"),
    *("$recycle.bin", "system volume information", "lost+found"),
}


class _Folder(Dataset):
    samples: list[Any]

    def __init__(
        self,
        root: str | os.PathLike[str],
        loader: Callable[[str], Any] | None = None,
        extensions: Sequence[str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
    ) -> None:
        given = {"loader": loader, "transform": transform, "is_valid_file": is_valid_file}
        for name, function in given.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
        self.root, self.transform = os.path.expanduser(root), transform
        self.loader = load_rgb if loader is None else loader
        self._is_valid_file = is_valid_file
        if extensions is None:
            extensions = _IMAGES if is_valid_file is None else [""]
        extensions = [extensions] if isinstance(extensions, str) else extensions
        self.extensions = tuple(suffix.lower() for suffix in extensions)
        self._find_samples()

    def __len__(self) -> int:
        return len(self.samples)

    def _find_samples(self) -> None:
        raise NotImplementedError

    def _chosen(self, paths: list[str], where: str, advice: str = "") -> list[str]:
        chosen = [path for path in paths if path.lower().endswith(self.extensions)]
        chosen = list(filter(self._is_valid_file, chosen))
        if not chosen:
            wanted = f"end in {', '.join(self.extensions)}"
            wanted = "pass is_valid_file" if self._is_valid_file else wanted
            raise RuntimeError(f"Found no files {where} {self.root} that {wanted}.{advice}")
        others = [path for path in paths if path.lower().endswith(_OTHER_IMAGES)]
        if others and self.extensions == _IMAGES and get_rank() == 0:
            warnings.warn(
                f"Left out {len(others)} images for their suffix, such as {others[0]}. Convert "
                "them, or say which suffixes to read with `extensions`.",
                RuntimeWarning,
                stacklevel=4,
            )
        return chosen

    def _read(self, path: str) -> Any:
        try:
            sample = self.loader(path)
            return sample if self.transform is None else self.transform(sample)
        except Exception as error:
            if path not in str(error):
                error.add_note(f"Raised for the file {path}.")
            raise


class DatasetFolder(_Folder):
    """Labelled images, from a folder with a subfolder for each class.

    A sample is `(image, label)`. Hidden names, and strays such as `Thumbs.db`, are passed over.

    Args:
        root: The folder. Each class's files may lie at any depth in its subfolder.
        loader: Makes a sample of a path. The default gives an upright Pillow image in 8-bit RGB.
        extensions: The suffixes to read, in any case. By default, those of common images.
        transform: Changes each image.
        is_valid_file: Says whether to read a path. Without `extensions`, it alone decides.
    """

    classes: list[str]
    """The subfolders' names, sorted. A label is a place in this list."""
    class_to_idx: dict[str, int]
    """Each class's label, by name."""
    samples: list[tuple[str, int]]
    """Each file's path and label."""
    targets: list[int]
    """Each file's label."""

    def _find_samples(self) -> None:
        self.classes = [entry.name for entry in _entries(self.root) if entry.is_dir()]
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        ancestors = (os.path.realpath(self.root),)
        labels = {
            path: label
            for label, name in enumerate(self.classes)
            for path in _files_under(os.path.join(self.root, name), ancestors)
        }
        advice = " Each class needs a subfolder; for images without labels, use ImageFolder."
        paths = self._chosen(list(labels), "in subfolders of", advice)
        self.samples = [(path, labels[path]) for path in paths]
        self.targets = [label for _, label in self.samples]

    def __getitem__(self, idx: int) -> tuple[Any, int]:
        path, label = self.samples[idx]
        return self._read(path), label


class ImageFolder(_Folder):
    """Images without labels, from a folder and its subfolders.

    A sample is `[image]`. Unlike torchvision's class of this name, it has no labels: for those, use
    `DatasetFolder`, whose arguments it shares.
    """

    samples: list[str]
    """Each file's path."""

    def _find_samples(self) -> None:
        self.samples = self._chosen(_files_under(self.root), "in")

    def __getitem__(self, idx: int) -> list[Any]:
        return [self._read(self.samples[idx])]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [x for x in entries if not x.name.startswith(".") and x.name.lower() not in _STRAYS]
    return sorted(kept, key=lambda entry: entry.name)


def _files_under(folder: str, ancestors: tuple[str, ...] = ()) -> list[str]:
    """By folder and then by name, so that every host has the same order."""
    return sorted(_walk(folder, ancestors), key=os.path.split)


def _walk(folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    """Unlike `os.walk`, it ends at a link that leads back, and hides no unreadable folder."""
    if (real := os.path.realpath(folder)) not in ancestors:
        for entry in _entries(folder):
            yield from _walk(entry.path, (*ancestors, real)) if entry.is_dir() else [entry.path]
