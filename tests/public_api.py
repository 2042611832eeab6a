"""Lists the public names, signatures and stored ops, and compares them with what is promised.

Annotations are left out, since their text varies with the versions of Python and NumPy.
"""

import ast
import enum
import functools
import inspect
import itertools
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import collectives.gpus
import dpt
from dpt.autodiff.hooks import TensorHookRemoveHelper
from dpt.communication import Task
from dpt.inference.predictor import InputHandle, OutputHandle, Predictor
from dpt.ir.op import REGISTRY
from dpt.nn.hooks import HookRemoveHelper
from dpt.runtime.data_parallel import DataParallel
from dpt.spellings.attributes import Missing
from dpt.static.models.format import can_be_saved
from dpt.static.program import Block, Operator
from dpt.tensor.scope import ScopeVariable
from dpt.tensor.tensor import Parameter
from launch.cli.options import build_parser

PINS = Path(__file__).with_suffix(".txt")
MODULES = (dpt, *(getattr(dpt, name) for name in dpt._ON_DEMAND), collectives, collectives.gpus)
RETURNED, LAUNCHER, OPS = "Objects that dpt returns", "dpt-launch", "Ops in saved models"
STORED_OPS = [
    op
    for _, op in sorted(REGISTRY.items())
    if can_be_saved(op) and op.infer.__module__.startswith(("dpt.ops", "dpt.ir"))
]

# Users get these from functions, so their members are promised and their constructors are not.
RETURNED_CLASSES = (
    *(DataParallel, dpt.Tensor, Parameter, Block, Operator, ScopeVariable),
    *(Predictor, InputHandle, OutputHandle, dpt.jit.TranslatedLayer, dpt.onnx.ImportedLayer),
    *(TensorHookRemoveHelper, Task),
    *(HookRemoveHelper, collectives.Communicator, dpt.static.BuildStrategy.ReduceStrategy),
)
# Every op reads `dims`, and the counters are attributes only because `state_dict` names them.
NOT_PROMISED = {"Tensor.dims", "ReduceOnPlateau.cooldown_counter", "ReduceOnPlateau.num_bad_epochs"}

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor"
_OTHERS = "lt le gt ge neg abs invert bool int float index len iter getitem setitem call enter"
PROTOCOLS = {
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")),
    *(f"__{name}__" for name in f"{_OTHERS} array dlpack dlpack_device".split()),
}


@dataclass
class Entry:
    section: str
    name: str
    signature: str = ""
    docstring: str = ""
    owner: str = ""
    """For a member, the name of its class."""
    is_inherited: bool = False
    """A public base class has it, with the same arguments."""

    @property
    def summary(self):
        return " ".join(self.docstring.split("\n\n")[0].split())


class Text(str):
    __repr__ = str.__str__


def default_of(value):
    if isinstance(value, enum.Enum):
        return Text(f"{type(value).__name__}.{value.name}")
    if isinstance(value, bool | int | float | str | tuple | None):
        return value
    return value if value is inspect.Parameter.empty else Text("...")


def signature_of(function, skipped=0):
    parameters = [
        parameter.replace(annotation=parameter.empty, default=default_of(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[skipped:]))


def docstring_of(thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    is_generated = inspect.isclass(thing) and text.startswith(f"{thing.__name__}(")
    return "" if is_generated else text


@functools.cache
def attribute_docstrings(kind):
    """The strings that follow attributes in the body of a class, which Python does not keep."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    return {
        re.split("[ :]", ast.unparse(before))[0]: inspect.cleandoc(ast.literal_eval(after.value))
        for before, after in itertools.pairwise(definition.body)
        if isinstance(before, ast.Assign | ast.AnnAssign) and isinstance(after, ast.Expr)
        if isinstance(after.value, ast.Constant)
    }


def members_of(kind):
    """Those that the project defines, operators included, each with its signature and docstring."""
    found, attributes = {}, {}
    for owner in reversed(kind.__mro__):
        if owner.__module__.split(".")[0] in ("dpt", "collectives"):
            own = dict.fromkeys(inspect.get_annotations(owner)) | dict(vars(owner))
            own = {x: member for x, member in own.items() if not isinstance(member, Missing)}
            found |= {x: own[x] for x in own if f"{owner.__name__}.{x}" not in NOT_PROMISED}
            attributes |= attribute_docstrings(owner)
    described = {}
    for name, member in sorted(found.items()):
        function = getattr(member, "__func__", member)
        if name.startswith("_"):
            if name in PROTOCOLS and inspect.isfunction(function):
                described[name] = "", ""
        elif inspect.isfunction(function):
            skipped = not isinstance(member, staticmethod)
            described[name] = signature_of(function, skipped), docstring_of(function)
        else:
            has_own = isinstance(member, property) or inspect.isclass(member)
            described[name] = "", attributes.get(name, docstring_of(member) if has_own else "")
    return described


def class_entries(section, name, kind, public):
    constructor = kind.__init__
    is_ours = inspect.isfunction(constructor) and not constructor.__module__.startswith("unittest")
    is_called = kind not in (*RETURNED_CLASSES, dpt.optimizer.Optimizer)
    arguments = signature_of(kind) if is_ours and is_called else ""
    yield Entry(section, name, arguments, docstring_of(kind))
    bases = [base for base in kind.__mro__[1:] if base in public]
    for base in bases:
        is_indirect = base is not bases[0]
        yield Entry(section, f"{name} extends {public[base]}", "", "", name, is_indirect)
    inherited = members_of(bases[0]) if bases else {}
    for key, (signature, docstring) in members_of(kind).items():
        is_inherited = key in inherited and inherited[key][0] == signature
        yield Entry(section, f"{name}.{key}", signature, docstring, name, is_inherited)


def exports_of(module):
    things = {name: getattr(module, name) for name in sorted(module.__all__)}
    for name, thing in things.items():
        if not inspect.ismodule(thing):
            yield module.__name__, f"{module.__name__}.{name}", thing
    for thing in filter(inspect.ismodule, things.values()):
        yield from exports_of(thing)


def entries():
    found = {export[1]: export for module in MODULES for export in exports_of(module)}
    exports = sorted(
        found.values(), key=lambda export: (not export[0].startswith("dpt"), export[0])
    )
    public = {thing: name for _, name, thing in reversed(exports) if inspect.isclass(thing)}
    for section, name, thing in exports:
        if inspect.isclass(thing):
            yield from class_entries(section, name, thing, public)
        elif callable(thing):
            yield Entry(section, name, signature_of(thing), docstring_of(thing))
        else:
            is_type = isinstance(thing, np.dtype)
            yield Entry(section, name, "", f"The element type {thing}." if is_type else "")
    for kind in RETURNED_CLASSES:
        if kind not in public:
            yield from class_entries(RETURNED, kind.__name__, kind, public)
    for action in build_parser()._actions:
        words = action.help % vars(action)
        arguments = "()" if action.nargs == 0 else f"(value={action.default!r})"
        for index, flag in enumerate(action.option_strings):
            summary = f"the same as `{action.option_strings[0]}`" if index else words
            yield Entry(LAUNCHER, f"{LAUNCHER} {flag}", arguments, summary)
    for op in STORED_OPS:
        # As required keywords, since old files would lack an attribute that is added.
        attributes = sorted({key for sample in op.samples for key in sample.attrs})
        arguments = ", ".join(["*", *attributes] if attributes else [])
        yield Entry(OPS, f"op {op.name}", f"({arguments})")


def signatures(entries):
    return {entry.name: entry.signature for entry in entries}


def read_pins():
    halves = (line.partition("(") for line in PINS.read_text().splitlines())
    return {name: bracket + rest for name, bracket, rest in halves}


def parse(signature):
    """The names that go by position, in order; those that go by name; and each one's default."""
    found = ast.parse(f"def f{signature}: ...").body[0].args
    ordered = found.posonlyargs + found.args
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults + found.kw_defaults
    pairs = zip(ordered + found.kwonlyargs, defaults, strict=True)
    arguments = {argument.arg: default and ast.unparse(default) for argument, default in pairs}
    arguments |= {star: "" for star, rest in (("*", found.vararg), ("**", found.kwarg)) if rest}
    positions = [argument.arg for argument in ordered] + ["*"] * bool(found.vararg)
    return positions, {argument.arg for argument in found.args + found.kwonlyargs}, arguments


def changes(old, new):
    """The ways in which a call that fits the signature `old` could fail or differ under `new`."""
    if not old:
        return
    if not new:
        yield "is no longer callable"
        return
    old_positions, old_named, old_defaults = parse(old)
    positions, named, defaults = parse(new)
    for name, default in old_defaults.items():
        if name not in defaults:
            yield f"lost the argument {name}"
        elif name in old_positions and positions[old_positions.index(name) :][:1] != [name]:
            yield f"moved the argument {name}"
        elif name in old_named - named:
            yield f"no longer takes {name} by name"
        elif default is not None and defaults[name] is None:
            yield f"now requires {name}"
        elif default is not None and defaults[name] != default:
            yield f"changed the default of {name} from {default} to {defaults[name]}"
    for name, default in defaults.items():
        if name not in old_defaults and default is None:
            yield f"now requires {name}"


def breaks(pinned, current):
    return [
        f"{name} {change}"
        for name, old in pinned.items()
        for change in (changes(old, current[name]) if name in current else ["is gone"])
    ]


def unpinned(pinned, entries):
    return [entry.name for entry in entries if not entry.is_inherited and entry.name not in pinned]
