"""Replaces functions of a Cython module, also for the Cython modules that call them from C.

Those look each one up in the module's `__pyx_capi__` as they are imported, so this must come first.
"""

import ctypes
import re

_python = ctypes.pythonapi
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", _python))
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", _python)
)
_TYPES = {
    "PyObject *": ctypes.py_object,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
}


def replace(module, name, function):
    """`function` gets the required arguments. C cannot pass on what it raises."""
    signature = _name_of(module.__pyx_capi__[name])
    result, listed = re.fullmatch(r"(.+?) ?\((.*)\)", signature.decode()).groups()
    # Cython's own arguments come last, where C lets a function ignore them.
    required = [x for x in listed.split(", ") if x != "void" and "__pyx" not in x]
    callback = ctypes.PYFUNCTYPE(_TYPES[result], *(_TYPES[x] for x in required))(function)
    _python.Py_IncRef(ctypes.py_object((callback, signature)))  # CuPy calls it to the very end
    module.__pyx_capi__[name] = _capsule(callback, signature, None)
    setattr(module, name, lambda *given, **_: function(*given[: len(required)]))
