"""Paddle's path to `dpt.unique_name`."""

from dpt.unique_name import generate, guard

__all__ = ["generate", "guard"]
