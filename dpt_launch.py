"""A private name for the package in `launch/`, since many users have a `launch` of their own.

The launcher, its processes and dpt all import it by this name, so its own imports are relative.
It has no `__init__.py`, with which it would hide a user's `launch/` that has none.
"""

import importlib.util
import os

_ROOT = os.path.dirname(__file__)

__path__ = [os.path.join(_ROOT, "launch")]


def _require_own_collectives() -> None:
    """`collectives` is a public name and holds the job's state, so it cannot have an alias."""
    spec = importlib.util.find_spec("collectives")
    own = os.path.join(_ROOT, "collectives", "__init__.py")
    if spec and spec.origin and os.path.realpath(spec.origin) != os.path.realpath(own):
        raise ImportError(
            f"{spec.origin} hides dpt's package `collectives`, which has the same name. "
            "Rename it, or move it out of the script's folder and PYTHONPATH."
        )


_require_own_collectives()
