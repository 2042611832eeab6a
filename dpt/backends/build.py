"""The build cache: C compiled into shared libraries, by content, flags, compiler and processor."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from dpt import settings
from dpt.files import write_atomically

T = TypeVar("T")

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)
_IN_MEMORY = "/dev/shm"


class BuildError(RuntimeError):
    """A failed build: there is no compiler, or it refused the source."""


class NoFolderError(BuildError, OSError):
    """A build that failed in the cache, and in each folder that can stand in for it."""


def build(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    compiler = find_compiler(settings.c_compiler(), "C")
    command = [*compiler, *flags, "-shared", "-fPIC", "-x", "c", "-", "-lm"]
    file_name = digest(source, command, identity_of(compiler)) + ".so"

    def compile_to(output: Path) -> None:
        run_compiler([*command, "-o", str(output)], source, output.parent)
        seal(output)

    def load(cache: Path) -> ctypes.CDLL:
        library = cache / file_name
        if not is_intact(library):
            with locked(library):
                if not is_intact(library):
                    write_atomically(library, compile_to)
        return ctypes.CDLL(str(library))

    return in_cache(load)


def find_compiler(command: Sequence[str], language: str) -> list[str]:
    name, *options = command
    if (compiler := shutil.which(name)) is None:
        raise BuildError(f"no {language} compiler named {name!r} was found")
    return [compiler, *options]


def run_compiler(
    command: Sequence[str], source: str, folder: Path
) -> subprocess.CompletedProcess[str]:
    """Its temporary files go into `folder`, so that a build needs room on one disk only."""
    variables = {**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"}
    run = subprocess.run(
        command,
        input=source,
        capture_output=True,
        text=True,
        errors="replace",
        env=variables,
        check=False,
    )
    if not run.returncode:
        return run
    for code in _OUT_OF_SPACE:
        if os.strerror(code) in run.stderr:
            raise OSError(code, os.strerror(code), str(folder))
    raise BuildError(f"{command[0]} failed with status {run.returncode}:\n{run.stderr}")


def seal(library: Path) -> None:
    """Append its checksum, which the loader ignores."""
    content = library.read_bytes()
    library.write_bytes(content + hashlib.sha256(content).digest())


def is_intact(library: Path) -> bool:
    """Whether it exists as it was sealed. Loading a truncated library would kill the process."""
    content, size = library.read_bytes() if library.exists() else b"", hashlib.sha256().digest_size
    return hashlib.sha256(content[:-size]).digest() == content[-size:]


def identity_of(compiler: Sequence[str]) -> tuple[int, str]:
    """What, besides its command and its input, decides the code that it gives."""
    return os.stat(compiler[0]).st_mtime_ns, _processor()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    return settings.cache_folder() / "kernels"


def in_cache(load: Callable[[Path], T]) -> T:
    """A cache that is read-only or full should cost time, not the job, so it has stand-ins."""
    try:
        return load(cache_folder())
    except OSError as error:
        return in_temporary_folder(load, error)


def in_temporary_folder(load: Callable[[Path], T], *earlier_failures: OSError) -> T:
    failures = list(earlier_failures)
    for parent in (None, _IN_MEMORY):  # the usual one often shares the cache's disk
        try:
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                return load(Path(folder))
        except OSError as error:
            failures.append(error)
    raise NoFolderError(
        "No folder could hold and load a compiled library. Free some space, or name another folder "
        "in DPT_CACHE_DIR. The attempts:\n" + "\n".join(map(str, failures))
    )


@contextlib.contextmanager
def locked(file: Path) -> Iterator[None]:
    """The lock only saves work, and dies with its holder. Renaming is what makes a race safe."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@functools.cache
def _processor() -> str:
    """Code built for this host's instructions must not reach another that shares the cache."""
    fields = ("model name", "flags", "Features", "CPU implementer", "CPU part")
    with open("/proc/cpuinfo") as info:
        first_core = info.read(2**14).partition("\n\n")[0].splitlines()
    return "\n".join([platform.machine(), *(x for x in first_core if x.startswith(fields))])
