import numpy as np

from cupy._forward import compute, refuse_in_capture, require_device


def svd(a, full_matrices=True, compute_uv=True):
    require_device(a)
    refuse_in_capture("cuSOLVER")
    return compute(np.linalg.svd, a, full_matrices, compute_uv)


def norm(x, ord=None, axis=None, keepdims=False):
    require_device(x)
    return compute(np.linalg.norm, x, ord, axis, keepdims)
