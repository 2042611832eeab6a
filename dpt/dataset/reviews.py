"""Finds the labelled reviews in an aclImdb archive or folder."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

from dpt.dataset.archives import read_archive

SPLITS = ("train", "test")
CLASSES = ("pos", "neg")
# No leading dot: macOS leaves a "._" twin beside each file that it copies.
_NAME = re.compile(r"[^./][^/]*\.(?i:txt)")
_MEMBER = re.compile(rf"(.*/)?((?:train|test)/(?:pos|neg))/({_NAME.pattern})")


def read_reviews(source: Path, split: str, kind: str) -> list[bytes]:
    """In order of file name, so that an archive and its folder agree."""
    group = f"{split}/{kind}"
    files: Mapping[str, bytes]
    if source.is_dir():
        found = (file for file in (source / group).glob("*") if _NAME.fullmatch(file.name))
        files = {file.name: file.read_bytes() for file in found if not file.is_dir()}
    else:
        status = source.stat()
        files = _groups(source.absolute(), status.st_size, status.st_ctime_ns).get(group, {})
    if not files:
        raise ValueError(
            f"{source} has no reviews in {group}. It must hold aclImdb's folders, "
            "{train,test}/{pos,neg}/*.txt."
        )
    return [files[name] for name in sorted(files)]


@functools.lru_cache(maxsize=1)
def _groups(archive: Path, *version: int) -> dict[str, dict[str, bytes]]:
    """Kept, so that the dictionary and both splits cost one pass over the archive in all."""
    groups: dict[str, dict[str, bytes]] = {}
    roots = set()
    for name, content in read_archive(archive, _MEMBER.fullmatch):
        *root, split, kind, file = Path(name).parts
        roots.add("/".join(root))
        groups.setdefault(f"{split}/{kind}", {})[file] = content
    if len(roots) > 1:
        raise ValueError(
            f"{archive} holds several sets of reviews, in {sorted(roots)}. Unpack it and pass the "
            "folder of one."
        )
    return groups
