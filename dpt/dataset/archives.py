"""Reads files out of .tar.gz, .tar and .zip archives, in one pass and without unpacking them."""

import gzip
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Self

_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError, zipfile.BadZipFile)


def read_archive(path: Path, is_wanted: Callable[[str], object]) -> Iterator[tuple[str, bytes]]:
    """Names and contents. The format is told by content, since browsers unpack and keep names."""
    with path.open("rb") as file:
        start = file.peek(tarfile.BLOCKSIZE)
        try:
            if start.startswith(b"PK"):
                yield from _read_zip(file, is_wanted)
            elif start.startswith(b"\x1f\x8b"):
                yield from _read_tar(gzip.GzipFile(fileobj=file), is_wanted)
            elif start.startswith(b"ustar", 257):
                yield from _read_tar(file, is_wanted)
            else:
                raise ValueError(
                    f"{path} is not a .tar.gz, .tar or .zip archive: it "
                    + (f"starts with {start[:20]!r}." if start else "is empty.")
                )
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is truncated or corrupt ({error}). Download or copy it again."
            ) from None


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end, which would lose files."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(error) from None


def _read_tar(
    file: BufferedReader | gzip.GzipFile, is_wanted: Callable[[str], object]
) -> Iterator[tuple[str, bytes]]:
    contents: dict[str, bytes] = {}  # a hard link names an earlier file in place of its content
    with tarfile.open(fileobj=file, mode="r|", tarinfo=_StrictHeader) as archive:
        for member in archive:
            if member.isdir() or not is_wanted(member.name):
                continue
            if member.isfile() and (content := archive.extractfile(member)):
                contents[member.name] = content.read()
            elif member.islnk() and member.linkname in contents:
                contents[member.name] = contents[member.linkname]
            else:
                raise ValueError(
                    f"{member.name} in {file.name} is a link. Pack the files themselves (tar -h)."
                )
            yield member.name, contents[member.name]
    while file.read(2**20):  # gzip verifies its checksum at the very end
        pass


def _read_zip(
    file: BufferedReader, is_wanted: Callable[[str], object]
) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.replace("\\", "/")  # as some Windows tools write it
            if is_wanted(name):
                try:
                    content = archive.read(member)
                except RuntimeError as error:  # a password, or a method that Python lacks
                    raise ValueError(f"Unpack {file.name} and pass the folder: {error}") from None
                yield name, content
