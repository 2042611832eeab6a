"""Turns an ONNX file into a layer: `reader`, then `weights` and `rewrites`, then `layer`."""
