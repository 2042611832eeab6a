"""Choosing a device, and the interface through which another package adds one."""

from dpt.places import get_device, is_compiled_with_cuda, set_device
from dpt.tensor.plugin import Device

__all__ = ["Device", "get_device", "is_compiled_with_cuda", "set_device"]
