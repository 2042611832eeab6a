"""Gradients that you write yourself."""

from dpt.autodiff.py_layer import PyLayer, PyLayerContext

__all__ = ["PyLayer", "PyLayerContext"]
