"""Starts a CPU_NUM script again, in its own process."""

import multiprocessing
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from collectives import environment

_first_folder = os.getcwd() if environment.MAX_RESTARTS in os.environ else "."
_first_process = os.getpid()


def can_rerun() -> bool:
    """Whether the command line would run this same program: no notebook, pipe or child does."""
    is_child = os.getpid() != _first_process or multiprocessing.parent_process()
    if is_child or sys.flags.interactive:
        return False
    main, words = sys.modules["__main__"], sys.orig_argv[1:]
    if spec := getattr(main, "__spec__", None):
        return spec.name.removesuffix(".__main__") in words
    script = getattr(main, "__file__", "")
    named = (os.path.realpath(Path(_first_folder, word)) for word in words)
    return os.path.isfile(script) and os.path.realpath(script) in named


def rerun(variables: Mapping[str, str]) -> NoReturn:
    sys.stdout.flush()
    os.chdir(_first_folder)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **variables})
