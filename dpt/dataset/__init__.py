"""Public data sets."""

from dpt.dataset import imdb, mnist

__all__ = ["imdb", "mnist"]
