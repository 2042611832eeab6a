"""Compiles C into shared libraries, cached by content, flags, compiler and processor."""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from dpt import settings


class BuildError(RuntimeError):
    """There is no compiler, or it refused the source."""


def build(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    name, *options = settings.c_compiler()
    if (compiler := shutil.which(name)) is None:
        raise BuildError(f"no C compiler named {name!r} was found")
    command = [compiler, *options, *flags, "-shared", "-fPIC", "-x", "c", "-", "-lm"]
    identity = (source, command, os.stat(compiler).st_mtime_ns, _processor())
    file_name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32] + ".so"
    try:
        return _load_or_compile(settings.cache_folder() / "kernels" / file_name, command, source)
    except OSError:  # a read-only home folder should cost time, not the job
        with tempfile.TemporaryDirectory() as folder:
            return _load_or_compile(Path(folder, file_name), command, source)


def _load_or_compile(library: Path, command: list[str], source: str) -> ctypes.CDLL:
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        # The lock only saves work, and dies with its holder. Renaming is what makes a race safe.
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(library, command, source)
    return ctypes.CDLL(str(library))


def _compile(library: Path, command: list[str], source: str) -> None:
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        output = Path(folder, library.name)
        run = subprocess.run(
            [*command, "-o", output], input=source, capture_output=True, text=True, check=False
        )
        if run.returncode:
            raise BuildError(f"{command[0]} failed with status {run.returncode}:\n{run.stderr}")
        with output.open("rb") as built:
            os.fsync(built.fileno())
        output.replace(library)


@functools.cache
def _processor() -> str:
    """Code built for this host's instructions must not reach another that shares the cache."""
    fields = ("model name", "flags", "Features", "CPU implementer", "CPU part")
    with open("/proc/cpuinfo") as info:
        first_core = info.read(2**14).partition("\n\n")[0].splitlines()
    return "\n".join([platform.machine(), *(x for x in first_core if x.startswith(fields))])
