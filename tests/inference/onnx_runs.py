"""Checks exported files with ONNX, and runs them in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import dpt
from dpt.ir.op import REGISTRY
from dpt.static.models.format import can_be_saved

EXPORTED_OPS = [op for op in REGISTRY.values() if op.onnx and can_be_saved(op)]


def runner(prefix):
    model = onnx.load(f"{prefix}.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, model.opset_import[0].version) == (8, 17)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(inputs):
        arrays = []
        for x in inputs:
            arrays += [np.concatenate(x), np.array([*map(len, x)])] if type(x) is list else [x]
        return session.run(
            None, dict(zip([x.name for x in session.get_inputs()], arrays, strict=True))
        )

    return run


def exported(forward, spec, prefix):
    layer = dpt.nn.Layer()
    layer.forward = forward
    dpt.onnx.export(layer, prefix, spec)
    return runner(prefix)
