"""Public data sets."""

from dpt.dataset import mnist

__all__ = ["mnist"]
