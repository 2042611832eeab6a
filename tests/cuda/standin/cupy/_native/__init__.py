"""Builds C++ for the host, cached by content."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import platformdirs

from cupy.cuda.compiler import CompileException

HERE = Path(__file__).parent
_FLAGS = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-exceptions", "-shared", "-fPIC"]
_FLAGS += ["-fno-gnu-unique"]  # as in CUDA, modules may use the same names


def compiler(text, *arguments):
    run = subprocess.run(
        ["g++", "-std=c++17", *arguments, "-x", "c++", "-"],
        input=text,
        capture_output=True,
        text=True,
        check=False,
    )
    if run.returncode:
        raise CompileException(run.stderr)
    return run.stdout


def build(identity, make_text):
    """The path of the library. `make_text` is called only if none is cached for `identity`."""
    cache = Path(os.environ.get("DPT_CACHE_DIR") or platformdirs.user_cache_dir("dpt"))
    digest = hashlib.sha256(repr((identity, _own_text())).encode()).hexdigest()[:32]
    library = cache.absolute() / "standin" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                compiler(make_text(), *_FLAGS, "-o", library.with_suffix(".part"))
                library.with_suffix(".part").replace(library)
    return str(library)


@functools.cache
def support(name):
    return ctypes.CDLL(build(name, lambda: f'#include "{HERE / name}"'))


@functools.cache
def _own_text():
    files = [HERE.parent / "_raw.py", *HERE.glob("*.*"), *HERE.glob("include/*")]
    return [file.read_text() for file in sorted(files)]
