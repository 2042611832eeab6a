"""cuBLAS and NCCL as libraries in which every call succeeds and does nothing."""

import ctypes
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

from tests.jobs import ROOT

_ANSWERS = {
    "ncclGetVersion": "(int *version) { *version = 22809; return 0; }",
    "ncclCommInitRankConfig": "(long *comm) { *comm = 1; return 0; }",
    "ncclCommGetAsyncError": "(long comm, int *status) { return *status = 0; }",
    "cublasCreate_v2": "(long *handle) { *handle = 1; return 0; }",
}


def load():
    """Whoever asks for one of them by name then gets the one that is loaded."""
    own = (ROOT / "dpt/backends/cuda").glob("*.py")
    own_calls = re.findall(r'"(cublas[A-Z]\w+)"', "".join(x.read_text() for x in own))
    soname, functions = _linked_to("cublas")
    _load(soname.replace("cublas", "cublasLt"), [])  # which is sought first
    _load(soname, {*functions, *own_calls})
    _load(*_linked_to("nccl"))


def _linked_to(name):
    """The library that CuPy's wrapper needs, and the functions in it."""
    wrapper = Path(importlib.util.find_spec(f"cupy_backends.cuda.libs.{name}").origin)
    strings = wrapper.read_bytes().decode("latin-1")
    soname = re.search(rf"lib{name}\.so\.\d+", strings)[0]
    return soname, set(re.findall(rf"(?<=\0){name}[A-Z]\w+(?=\0)", strings))


def _load(soname, functions):
    source = "\n".join(f"int {x}{_ANSWERS.get(x, '() { return 0; }')}" for x in functions)
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/{soname}"
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{soname},--default-symver", "-o", library]
        subprocess.run(["cc", "-xc", "-", *flags], input=source.encode(), check=True)
        ctypes.CDLL(library)
