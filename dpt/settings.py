"""The environment variables that dpt itself reads. The launcher's are in `collectives.cores`."""

import math
import os
import shlex
from pathlib import Path

import platformdirs

from collectives import environment


def cache_folder() -> Path:
    """Where built kernels and downloads are kept."""
    return Path(os.environ.get("DPT_CACHE_DIR") or platformdirs.user_cache_dir("dpt")).absolute()


def c_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def cxx_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def cuda_compiler() -> list[str]:
    return shlex.split(os.environ.get("CUDACXX") or "nvcc")


def profile_file() -> Path | None:
    name = os.environ.get(environment.PROFILE)
    return Path(name).absolute() if name else None


def shared_from_bytes() -> float:
    """The size of a step's weights from which a host's workers keep one copy of its state."""
    text = os.environ.get("DPT_SHARE_FROM_MB", "").strip() or "8"
    try:
        mebibytes = float(text)
    except ValueError:
        mebibytes = math.nan
    if not mebibytes >= 0:
        raise ValueError(f"DPT_SHARE_FROM_MB must be a number from 0 to inf, not {text!r}.")
    return mebibytes * 2**20


def checks_nan() -> bool:
    return os.environ.get(environment.CHECK_NAN, "").strip() not in ("", "0")
