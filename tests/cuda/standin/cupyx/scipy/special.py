import math

import numpy as np
from cupy._forward import compute, require_device


def erf(x, out=None):
    """CuPy's first loop is float16 -> float64."""
    require_device(x)
    dtype = "float32" if x.dtype.name in ("float32", "bfloat16") else "float64"
    return compute(lambda x: np.vectorize(math.erf, otypes=[dtype])(x.astype(float)), x, out=out)
