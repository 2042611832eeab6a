"""The build cache: C compiled into shared libraries, by content, flags, compiler and processor."""

import contextlib
import ctypes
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


class BuildError(RuntimeError):
    """A failed build: there is no compiler, or it refused the source."""


def build(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    compiler = find_compiler(settings.c_compiler(), "C")
    command = [*compiler, *flags, "-shared", "-fPIC", "-x", "c", "-", "-lm"]
    file_name = digest(source, command, identity_of(compiler)) + ".so"

    def compile_to(output: Path) -> None:
        run_compiler([*command, "-o", str(output)], source)

    def load(cache: Path) -> ctypes.CDLL:
        library = cache / file_name
        if not library.exists():
            with locked(library):
                if not library.exists():
                    write_atomically(library, compile_to)
        return ctypes.CDLL(str(library))

    return in_cache(load)


def find_compiler(command: Sequence[str], language: str) -> list[str]:
    name, *options = command
    if (compiler := shutil.which(name)) is None:
        raise BuildError(f"no {language} compiler named {name!r} was found")
    return [compiler, *options]


def run_compiler(command: Sequence[str], source: str = "") -> subprocess.CompletedProcess[str]:
    run = subprocess.run(
        command, input=source, capture_output=True, text=True, errors="replace", check=False
    )
    if run.returncode:
        raise BuildError(f"{command[0]} failed with status {run.returncode}:\n{run.stderr}")
    return run


def identity_of(compiler: Sequence[str]) -> tuple[int, str]:
    """What, besides its command and its input, decides the code that it gives."""
    return os.stat(compiler[0]).st_mtime_ns, _processor()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def in_cache(load: Callable[[Path], T]) -> T:
    try:
        return load(settings.cache_folder() / "kernels")
    except OSError:  # a read-only home folder should cost time, not the job
        with tempfile.TemporaryDirectory() as folder:
            return load(Path(folder))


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
