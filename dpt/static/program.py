"""The Program that users build, the default pair of them, and their inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike

from dpt import unique_name
from dpt.ir import program as ir
from dpt.ir.dims import Symbol
from dpt.ir.op import Type
from dpt.ir.structural import FEED
from dpt.ops import random
from dpt.ops.axes import as_shape
from dpt.ops.creation import full
from dpt.static.recorder import StaticRecorder
from dpt.tensor import dtypes
from dpt.tensor.dispatch import new_state
from dpt.tensor.mode import mode
from dpt.tensor.scope import Scope, global_scope, scope_guard
from dpt.tensor.state_dicts import set_tensors
from dpt.tensor.tensor import Parameter, Tensor, TensorLike


@dataclass(frozen=True)
class Operator:
    """A view of one of a program's operations. Views of the same one are equal."""

    _operation: ir.Operation

    @property
    def type(self) -> str:
        """The op's name, such as "add"."""
        return self._operation.type

    def all_attrs(self) -> dict[str, Any]:
        """Its attributes by name. One that was given as a tensor is that variable, or holds it."""
        return {key: _with_variables(item) for key, item in self._operation.all_attrs().items()}

    def __repr__(self) -> str:
        return repr(self._operation)


def _with_variables(attribute: object) -> object:
    if isinstance(attribute, list):
        return [_with_variables(part) for part in attribute]
    return Tensor(attribute) if isinstance(attribute, ir.Value) else attribute


class Block:
    """A view of a program's operations and variables."""

    def __init__(self, recorder: StaticRecorder) -> None:
        self._recorder = recorder

    @property
    def ops(self) -> list[Operator]:
        """The operations, in order."""
        return [Operator(operation) for operation in self._recorder.program]

    def has_var(self, name: str) -> bool:
        """Whether there is a variable of that name."""
        return name in self._recorder.latest

    def var(self, name: str) -> Tensor:
        """The variable of that name."""
        if not self.has_var(name):
            raise ValueError(f"The program has no variable named {name!r}.")
        if name in self._recorder.state:
            return self._recorder.state[name]
        self._recorder.catch_up_all()
        variable = Tensor(self._recorder.latest[name])
        variable._name = name
        if name in self._recorder.ragged:
            variable._lengths = self.var(f"{name}.lengths")
        return variable

    def all_parameters(self) -> list[Parameter]:
        """The parameters that the operations use."""
        return [x for x in self._recorder.state.values() if isinstance(x, Parameter)]


class Program:
    """A static program: the ops that were called while it was the default main program."""

    random_seed = 0
    """If not 0, the seed of the program's random ops: see `Executor.run`."""

    def __init__(self) -> None:
        self._recorder: StaticRecorder = StaticRecorder(lambda: _startup._recorder)

    def block(self, index: int) -> Block:
        """The view of its operations and variables. `index` is always 0."""
        if index != 0:
            raise IndexError("A program has one block, number 0.")
        return Block(self._recorder)

    def global_block(self) -> Block:
        """The same as `block(0)`."""
        return self.block(0)

    def all_parameters(self) -> list[Parameter]:
        """The parameters that it uses."""
        return self.block(0).all_parameters()

    def list_vars(self) -> list[Tensor]:
        """All its named variables."""
        return [self.block(0).var(name) for name in self._recorder.latest]

    def clone(self, for_test: bool = False) -> Program:
        """A copy that shares the parameters.

        For a test, it has no gradients and no updates, and dropout and batch norm infer.
        """
        twin = Program()
        twin._recorder = self._recorder.without_training() if for_test else self._recorder.copy()
        twin.random_seed = self.random_seed
        return twin

    def state_dict(self, mode: str = "all", scope: Scope | None = None) -> dict[str, Tensor]:
        """A snapshot, by name, of the parameters ("param"), the other state ("opt"), or both.

        With `ReduceStrategy.Reduce`, every worker must call this unless `mode` is "param".
        """
        if mode not in ("param", "opt", "all"):
            raise ValueError(f"mode is 'param', 'opt' or 'all', not {mode!r}.")
        with scope_guard(scope or global_scope()):
            return {
                name: Tensor(x._read())
                for name, x in self._lasting().items()
                if mode in ("all", "param" if isinstance(x, Parameter) else "opt")
            }

    def set_state_dict(
        self, state_dict: Mapping[str, TensorLike], scope: Scope | None = None
    ) -> tuple[list[str], list[str]]:
        """Copy values into its parameters and other state, by name.

        Returns the missing and the unexpected keys. If any shape is wrong, nothing is set.
        """
        with scope_guard(scope or global_scope()):
            return set_tensors(self._lasting(), state_dict, "program")

    def _lasting(self) -> dict[str, Tensor]:
        """The seed and the counter belong to the process, not to one program."""
        state = self._recorder.state.items()
        return {n: x for n, x in state if x not in {random._seed, random._counter}}

    def __repr__(self) -> str:
        return repr(self._recorder.program)


_main: Program = Program()
_startup: Program = Program()


def default_main_program() -> Program:
    """The program that ops are added to in static mode."""
    return _main


def default_startup_program() -> Program:
    """The program that gives parameters and optimizer state their first values."""
    return _startup


def enable_static() -> None:
    """From now on, ops are added to the default main program and not run."""
    mode.recorder = _main._recorder


def disable_static() -> None:
    """From now on, ops run as they are called, which is how dpt starts."""
    mode.recorder = None


def in_dynamic_mode() -> bool:
    """Whether ops run as they are called, and are not added to a static program."""
    return not isinstance(mode.recorder, StaticRecorder)


@contextlib.contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Make these the default programs inside the block."""
    outer = _main, _startup
    _set_defaults(main_program, startup_program or _startup)
    try:
        yield
    finally:
        _set_defaults(*outer)


def _set_defaults(main: Program, startup: Program) -> None:
    global _main, _startup
    if not isinstance(main, Program) or not isinstance(startup, Program):
        raise TypeError("program_guard takes dpt.static.Program objects.")
    _main, _startup = main, startup
    if not in_dynamic_mode():
        enable_static()


def static_recorder(caller: str) -> StaticRecorder:
    if not isinstance(mode.recorder, StaticRecorder):
        raise RuntimeError(f"{caller} builds a static program; call dpt.enable_static() first.")
    return mode.recorder


def data(
    name: str, shape: Sequence[int | None], dtype: DTypeLike | None = None, lod_level: int = 0
) -> Tensor:
    """An input of the program. A size of -1 or None is taken from each feed.

    With `lod_level=1` it is ragged: it is fed a list of arrays, and its rows are all their tokens.
    """
    recorder = static_recorder("static.data")
    if name in recorder.latest:
        raise ValueError(f"The program already has a variable named {name!r}.")
    if any(d is not None and d < -1 for d in shape):
        raise ValueError(f"The input {name!r} has shape {list(shape)}; a size that varies is -1.")
    dims = [Symbol(f"{name}.{axis}") if d in (-1, None) else d for axis, d in enumerate(shape)]
    kind = Type(as_shape(dims), dtypes.as_dtype(dtype))
    if lod_level not in (0, 1) or (lod_level and not (dims and isinstance(dims[0], Symbol))):
        raise ValueError(f"{name!r}: lod_level must be 0, or 1 with a shape that begins with -1.")
    if lod_level:
        samples = recorder.ragged[name] = Symbol(f"{name}.samples")
        recorder.feeds[name], lengths = recorder.record_ragged(
            name, samples, kind.shape[1:], kind.dtype
        )
        tokens = Tensor(recorder.feeds[name])
        tokens._lengths = Tensor(lengths)
        return tokens
    recorder.feeds[name] = recorder.record(FEED, (), {"name": name, "rows": True}, kind, name)
    return Tensor(recorder.feeds[name])


def create_global_var(
    shape: Sequence[int],
    value: float,
    dtype: DTypeLike,
    persistable: bool = False,
    *,
    name: str | None = None,
) -> Tensor:
    """A variable that is not trained. Unless `persistable`, each run starts it at `value`."""
    kind = Type(as_shape(shape), dtypes.as_dtype(dtype))
    name = name or unique_name.generate("global_var")
    if persistable:
        return new_state(Tensor, name, kind, lambda: full(shape, value, dtype))
    return alias(full(shape, value, dtype), name)


def alias(x: Tensor, name: str) -> Tensor:
    """A variable with the value of `x`, which can be fetched as `name`."""
    recorder = static_recorder(f"Making {name!r}")
    variable = Tensor(recorder.value_of(x))
    variable._name = name
    recorder.latest[name] = recorder.value_of(x)
    return variable
