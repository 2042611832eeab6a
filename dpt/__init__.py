"""Data-parallel training in which N workers give the result of one."""

import importlib as _importlib
import sys as _sys
import typing as _typing

import dpt_launch as _dpt_launch  # noqa: F401 (first, to name a module that hides collectives)
from dpt import (
    autograd,
    callbacks,
    dataset,
    distributed,
    geometric,
    io,
    linalg,
    metric,
    nn,
    optimizer,
    regularizer,
    static,
    unique_name,
)
from dpt.autodiff.recomputation import recompute
from dpt.autodiff.reverse import grad
from dpt.checkpoint.checkpointer import Checkpointer
from dpt.checkpoint.file import load, save
from dpt.control_flow.scan import scan
from dpt.hapi.model import Model
from dpt.hapi.summary import summary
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
from dpt.ops.arithmetic import remainder as floor_mod
from dpt.ops.arithmetic import remainder as mod
from dpt.ops.assignment import assign
from dpt.ops.bitwise import bitwise_and, bitwise_not, bitwise_or, bitwise_xor
from dpt.ops.casting import cast, clone, detach
from dpt.ops.closeness import allclose, equal_all, isclose
from dpt.ops.contractions import addmm, cross, inner, kron, mv, tensordot
from dpt.ops.creation import (
    arange,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    is_tensor,
    linspace,
    logspace,
    numel,
    ones,
    ones_like,
    to_tensor,
    zeros,
    zeros_like,
)
from dpt.ops.diagonals import (
    diag,
    diag_embed,
    diagflat,
    diagonal,
    trace,
    tril_indices,
    triu_indices,
)
from dpt.ops.distances import lerp, norm
from dpt.ops.einsum import einsum
from dpt.ops.formulas import (
    add_n,
    count_nonzero,
    diff,
    frac,
    heaviside,
    is_empty,
    logaddexp,
    logit,
    trunc,
)
from dpt.ops.functions import (
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    log2,
    log10,
    round,
    rsqrt,
    sin,
    sqrt,
    tanh,
)
from dpt.ops.in_place import increment
from dpt.ops.indexing import index_select
from dpt.ops.limits import finfo, iinfo, is_floating_point, is_integer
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
from dpt.ops.masking import masked_select, nonzero
from dpt.ops.moments import std, var
from dpt.ops.nans import fmax, fmin, nan_to_num, nanmean, nansum
from dpt.ops.order_statistics import amax, amin, kthvalue, median, nanmedian, nanquantile, quantile
from dpt.ops.pairwise import cdist, dist
from dpt.ops.products import cumprod, prod
from dpt.ops.random import normal, rand, randint, randn, seed, uniform
from dpt.ops.random import randn as standard_normal
from dpt.ops.rearranging import (
    broadcast_shape,
    broadcast_tensors,
    meshgrid,
    moveaxis,
    rot90,
    slice,
    strided_slice,
    unflatten,
    unstack,
)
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
from dpt.ops.scatter import (
    gather_nd,
    index_add,
    index_fill,
    index_put,
    index_sample,
    put_along_axis,
    scatter,
    scatter_nd,
    scatter_nd_add,
    take,
)
from dpt.ops.searching import bucketize, searchsorted
from dpt.ops.segments import bincount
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
from dpt.ops.trigonometry import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cosh,
    deg2rad,
    hypot,
    rad2deg,
    sinh,
    tan,
)
from dpt.ops.uniqueness import unique, unique_consecutive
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
from dpt.tensor.mode import LazyGuard, enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from dpt.tensor.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "CPUPlace",
    "CUDAPlace",
    "Checkpointer",
    "CustomPlace",
    "LazyGuard",
    "Model",
    "ParamAttr",
    "Progress",
    "RetraceWarning",
    "Tensor",
    "abs",
    "acos",
    "acosh",
    "add",
    "add_n",
    "addmm",
    "all",
    "allclose",
    "amax",
    "amin",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asin",
    "asinh",
    "assign",
    "atan",
    "atan2",
    "atanh",
    "attr_accepts_tensor",
    "autograd",
    "batch",
    "bernoulli",
    "bincount",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "bmm",
    "bool",
    "broadcast_shape",
    "broadcast_tensors",
    "broadcast_to",
    "bucketize",
    "callbacks",
    "cast",
    "cdist",
    "ceil",
    "chunk",
    "clip",
    "clone",
    "concat",
    "cos",
    "cosh",
    "count_nonzero",
    "create_parameter",
    "cross",
    "cumprod",
    "cumsum",
    "data_parallel",
    "dataset",
    "deg2rad",
    "detach",
    "diag",
    "diag_embed",
    "diagflat",
    "diagonal",
    "diff",
    "disable_static",
    "dist",
    "distributed",
    "divide",
    "dot",
    "einsum",
    "empty",
    "empty_like",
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
    "finfo",
    "flatten",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "floor_mod",
    "fmax",
    "fmin",
    "frac",
    "from_dlpack",
    "full",
    "full_like",
    "gather",
    "gather_nd",
    "geometric",
    "get_default_dtype",
    "get_device",
    "grad",
    "greater_equal",
    "greater_than",
    "heaviside",
    "hypot",
    "iinfo",
    "in_dynamic_mode",
    "increment",
    "index_add",
    "index_fill",
    "index_put",
    "index_sample",
    "index_select",
    "inner",
    "int8",
    "int16",
    "int32",
    "int64",
    "io",
    "is_compiled_with_cuda",
    "is_empty",
    "is_floating_point",
    "is_grad_enabled",
    "is_integer",
    "is_tensor",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "kron",
    "kthvalue",
    "lerp",
    "less_equal",
    "less_than",
    "linalg",
    "linspace",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logit",
    "logspace",
    "logsumexp",
    "masked_fill",
    "masked_select",
    "matmul",
    "max",
    "maximum",
    "mean",
    "median",
    "meshgrid",
    "metric",
    "min",
    "minimum",
    "mm",
    "mod",
    "moveaxis",
    "multinomial",
    "multiply",
    "mv",
    "nan_to_num",
    "nanmean",
    "nanmedian",
    "nanquantile",
    "nansum",
    "neg",
    "nn",
    "no_grad",
    "nonzero",
    "norm",
    "normal",
    "not_equal",
    "numel",
    "ones",
    "ones_like",
    "optimizer",
    "outer",
    "pow",
    "prod",
    "put_along_axis",
    "quantile",
    "rad2deg",
    "rand",
    "randint",
    "randn",
    "randperm",
    "reciprocal",
    "recompute",
    "regularizer",
    "remainder",
    "repeat_interleave",
    "reshape",
    "roll",
    "rot90",
    "round",
    "rsqrt",
    "save",
    "scale",
    "scan",
    "scatter",
    "scatter_nd",
    "scatter_nd_add",
    "searchsorted",
    "seed",
    "set_default_dtype",
    "set_device",
    "set_grad_enabled",
    "shape",
    "sign",
    "sin",
    "sinh",
    "slice",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "standard_normal",
    "static",
    "std",
    "strided_slice",
    "subtract",
    "sum",
    "summary",
    "t",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "testing",
    "tile",
    "to_tensor",
    "topk",
    "trace",
    "transpose",
    "tril",
    "tril_indices",
    "triu",
    "triu_indices",
    "trunc",
    "uint8",
    "unbind",
    "unflatten",
    "uniform",
    "unique",
    "unique_consecutive",
    "unique_name",
    "unsqueeze",
    "unstack",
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
    from dpt import models as models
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
    "models",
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
