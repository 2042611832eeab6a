"""The environment variables that dpt itself reads. The launcher's are in `launch.cores`."""

import os
import shlex
from pathlib import Path

import platformdirs

from launch import cores


def cache_folder() -> Path:
    """Where built kernels and downloads are kept."""
    return Path(os.environ.get("DPT_CACHE_DIR") or platformdirs.user_cache_dir("dpt")).absolute()


def c_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def bitwise_shards() -> int | None:
    """The fixed number of shards that bitwise mode cuts each batch into, if it is on."""
    text = os.environ.get(cores.BITWISE_SHARDS, "")
    return cores.parse_worker_count(text, cores.BITWISE_SHARDS) if text.strip() else None
