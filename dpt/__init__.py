"""Data-parallel training in which N workers give the result of one."""

import importlib as _importlib
import sys as _sys
import typing as _typing

import dpt_launch as _dpt_launch  # noqa: F401 (first, to name a module that hides collectives)
from dpt import (
    autograd,
    dataset,
    distributed,
    io,
    linalg,
    metric,
    nn,
    optimizer,
    regularizer,
    static,
    unique_name,
)
from dpt.autodiff.reverse import grad
from dpt.checkpoint.checkpointer import Checkpointer
from dpt.checkpoint.file import load, save
from dpt.io.readers import batch
from dpt.ir.op import attr_accepts_tensor
from dpt.nn.parameters import ParamAttr, create_parameter
from dpt.ops.arithmetic import (
    abs,
    add,
    clip,
    divide,
    floor_divide,
    maximum,
    minimum,
    multiply,
    neg,
    pow,
    reciprocal,
    remainder,
    scale,
    sign,
    square,
    subtract,
)
from dpt.ops.assignment import assign
from dpt.ops.casting import cast, clone, detach
from dpt.ops.closeness import allclose, equal_all, isclose
from dpt.ops.creation import (
    arange,
    eye,
    full,
    full_like,
    is_tensor,
    linspace,
    numel,
    ones,
    ones_like,
    to_tensor,
    zeros,
    zeros_like,
)
from dpt.ops.distances import lerp, norm
from dpt.ops.einsum import einsum
from dpt.ops.functions import (
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    round,
    rsqrt,
    sin,
    sqrt,
    tanh,
)
from dpt.ops.indexing import index_select
from dpt.ops.linalg import bmm, dot, matmul, mm, outer
from dpt.ops.logic import (
    equal,
    greater_equal,
    greater_than,
    isfinite,
    isinf,
    isnan,
    less_equal,
    less_than,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    masked_fill,
    not_equal,
    where,
)
from dpt.ops.moments import std, var
from dpt.ops.random import normal, rand, randint, randn, seed, uniform
from dpt.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumsum,
    logsumexp,
    max,
    mean,
    min,
    sum,
)
from dpt.ops.reordering import flip, repeat_interleave, roll
from dpt.ops.sampling import bernoulli, multinomial, randperm
from dpt.ops.selection import argsort, gather, sort, take_along_axis, topk, tril, triu
from dpt.ops.shapes import (
    broadcast_to,
    expand_as,
    flatten,
    reshape,
    squeeze,
    t,
    transpose,
    unsqueeze,
)
from dpt.ops.shapes import broadcast_to as expand
from dpt.ops.shapes import shape_of as shape
from dpt.ops.slicing import chunk, concat, split, stack, unbind
from dpt.ops.tiling import tile
from dpt.places import (
    CPUPlace,
    CUDAPlace,
    CustomPlace,
    get_device,
    is_compiled_with_cuda,
    set_device,
)
from dpt.progress import Progress
from dpt.runtime.data_parallel import data_parallel
from dpt.runtime.tracing.cache import RetraceWarning
from dpt.spellings.install import explain_names_in as _explain_names_in
from dpt.spellings.install import explain_spellings as _explain_spellings
from dpt.static.program import disable_static, enable_static, in_dynamic_mode
from dpt.tensor.dlpack import from_dlpack
from dpt.tensor.dtypes import as_dtype as _as_dtype
from dpt.tensor.dtypes import bool_ as bool
from dpt.tensor.dtypes import (
    float16,
    float32,
    float64,
    get_default_dtype,
    int8,
    int16,
    int32,
    int64,
    set_default_dtype,
    uint8,
)
from dpt.tensor.mode import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from dpt.tensor.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "CPUPlace",
    "CUDAPlace",
    "Checkpointer",
    "CustomPlace",
    "ParamAttr",
    "Progress",
    "RetraceWarning",
    "Tensor",
    "abs",
    "add",
    "all",
    "allclose",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "assign",
    "attr_accepts_tensor",
    "autograd",
    "batch",
    "bernoulli",
    "bmm",
    "bool",
    "broadcast_to",
    "cast",
    "ceil",
    "chunk",
    "clip",
    "clone",
    "concat",
    "cos",
    "create_parameter",
    "cumsum",
    "data_parallel",
    "dataset",
    "detach",
    "disable_static",
    "distributed",
    "divide",
    "dot",
    "einsum",
    "enable_grad",
    "enable_static",
    "equal",
    "equal_all",
    "erf",
    "exp",
    "expand",
    "expand_as",
    "expm1",
    "eye",
    "flatten",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "full",
    "full_like",
    "gather",
    "get_default_dtype",
    "get_device",
    "grad",
    "greater_equal",
    "greater_than",
    "in_dynamic_mode",
    "index_select",
    "int8",
    "int16",
    "int32",
    "int64",
    "io",
    "is_compiled_with_cuda",
    "is_grad_enabled",
    "is_tensor",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "lerp",
    "less_equal",
    "less_than",
    "linalg",
    "linspace",
    "load",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "masked_fill",
    "matmul",
    "max",
    "maximum",
    "mean",
    "metric",
    "min",
    "minimum",
    "mm",
    "multinomial",
    "multiply",
    "neg",
    "nn",
    "no_grad",
    "norm",
    "normal",
    "not_equal",
    "numel",
    "ones",
    "ones_like",
    "optimizer",
    "outer",
    "pow",
    "rand",
    "randint",
    "randn",
    "randperm",
    "reciprocal",
    "regularizer",
    "remainder",
    "repeat_interleave",
    "reshape",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scale",
    "seed",
    "set_default_dtype",
    "set_device",
    "set_grad_enabled",
    "shape",
    "sign",
    "sin",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "static",
    "std",
    "subtract",
    "sum",
    "t",
    "take_along_axis",
    "tanh",
    "testing",
    "tile",
    "to_tensor",
    "topk",
    "transpose",
    "tril",
    "triu",
    "uint8",
    "unbind",
    "uniform",
    "unique_name",
    "unsqueeze",
    "var",
    "where",
    "zeros",
    "zeros_like",
]


if _typing.TYPE_CHECKING:  # for editors and type checkers
    from dpt import amp as amp
    from dpt import cpp_extension as cpp_extension
    from dpt import device as device
    from dpt import inference as inference
    from dpt import jit as jit
    from dpt import onnx as onnx
    from dpt import testing as testing
    from dpt import utils as utils
    from dpt import vision as vision

_ON_DEMAND = (
    "amp",
    "cpp_extension",
    "device",
    "inference",
    "jit",
    "onnx",
    "testing",
    "utils",
    "vision",
)


def __getattr__(name: str) -> object:
    if name in _ON_DEMAND:  # every worker pays for what is imported above
        _explain_names_in(module := _importlib.import_module(f"dpt.{name}"))
        return module
    if name == "bfloat16":  # ml_dtypes is slow to import
        return _as_dtype(name)
    raise AttributeError(f"module 'dpt' has no attribute {name!r}")


_explain_spellings(_sys.modules[__name__])
