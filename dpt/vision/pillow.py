"""Pillow is optional, so it is imported when it is first needed."""

import functools
import importlib
import sys
from typing import Any, TypeAlias

PillowImage: TypeAlias = Any


@functools.cache
def pillow(module: str = "Image") -> Any:
    try:
        return importlib.import_module(f"PIL.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("dpt.vision needs Pillow: pip install pillow") from error


def is_pillow_image(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("PIL.Image"), "Image", ()))
