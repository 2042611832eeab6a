"""With this folder first on the path, `import cupy` gives the real CuPy over a stubbed driver.

CuPy's dispatch, its allocator and NVRTC run, and copies are made. No kernel runs, so whatever one
would compute is left as it was: mostly zero.
"""

import importlib
import os
import sys

from tests.cuda.stubbed import driver, libraries

sys.path.remove(os.path.dirname(__file__))
del sys.modules["cupy"]
libraries.load()
driver.replace_calls()
driver.adapt(importlib.import_module("cupy"))
