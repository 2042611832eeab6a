"""Prepared calls for convolution and pooling."""

from collections.abc import Callable

from dpt.backends.base import Call
from dpt.ir.op import Op

NATIVE: dict[Op, Callable[..., Call | None]] = {}
