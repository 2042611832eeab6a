"""Custom ops whose kernels are Python functions of NumPy or CuPy arrays."""

import functools
import inspect
import operator
import pickle
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dpt.cpp_extension.definition import GRAD, Definition, Frame, Groups
from dpt.ir.dims import Symbol
from dpt.ir.kinds import is_float
from dpt.ir.op import Type
from dpt.tensor.dtypes import as_dtype
from dpt.tensor.mode import mode

Function: TypeAlias = Callable[..., Any]


def python_op(
    signature: str,
    *,
    backward: Function | None = None,
    infer: Function | None = None,
    row_wise: bool = False,
    whole: str | Iterable[str] = (),
    summed: str | Iterable[str] = (),
    name: str | None = None,
) -> Callable[[Function], Function]:
    """Make an op of `forward(xp, *arguments) -> outputs`, where `xp` is NumPy or CuPy.

    `backward(xp, *arguments, *outputs, *output_gradients)` gives each tensor argument's gradient,
    and `infer(*arguments)` each output's `(shape, dtype)`.
    """
    if not isinstance(signature, str):
        raise TypeError('python_op needs a signature, as in @python_op("(x) -> y").')

    def declare(forward: Function) -> Function:
        op_name = name or forward.__name__
        op = _PythonOp(op_name, signature, forward, backward, infer, row_wise, whole, summed)
        function = op.as_function()
        unbound = functools.partial(function)  # as a class's attribute it takes no `self`
        vars(unbound).update(vars(function), __name__=op_name, __doc__=forward.__doc__)
        return unbound

    return declare


class _PythonOp(Definition):
    def __init__(
        self,
        name: str,
        signature: str,
        forward: Function,
        backward: Function | None,
        infer: Function | None,
        *rows: Any,
    ) -> None:
        if not name.isidentifier():
            raise ValueError(f"An op cannot be named {name!r}. Give python_op a `name`.")
        super().__init__(name, signature, backward is not None, *rows)
        self._kernels, self._rule = (forward, backward), infer
        self._recipe = (name, signature, forward, backward, infer, *rows)
        arguments, outputs = list(self.__signature__.parameters), self._signature.outputs
        _check_parameters(name, "forward", forward, ["xp", *arguments])
        if backward:
            gradients = [f"d{output}" for output in outputs]
            _check_parameters(name, "backward", backward, ["xp", *arguments, *outputs, *gradients])
        if infer:
            _check_parameters(name, "infer", infer, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """By value, because a pool's worker cannot import a script or a notebook."""
        import cloudpickle

        return _restored, (cloudpickle.dumps(self._recipe),)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if mode.recorder:
            mode.recorder.python_ops[self] = self.__name__
        return super()._call(args, kwargs)

    def _infer(self, inputs: Groups, attributes: Mapping[str, Any]) -> Sequence[Type | None]:
        names = self._signature.outputs
        if self._rule is None:
            return [None] * len(names)
        kinds = {name: [Type(x.shape, x.dtype) for x in group] for name, group in inputs.items()}
        inferred = _one_each(self._rule(*self._arguments(kinds, attributes)), names, "infer")
        return list(map(_as_type, inferred))

    def _run(self, xp: Any, frame: Frame) -> None:
        inputs = {name: list(map(_read_only, group)) for name, group in frame.inputs.items()}
        arguments = self._arguments(inputs, frame.attributes)
        if frame.is_backward:
            names = self._signature.outputs
            arguments += [inputs.get(n + end, [None])[0] for end in ("", GRAD) for n in names]
        function = self._kernels[frame.is_backward]
        assert function is not None
        results = _one_each(function(xp, *arguments), list(frame.outputs), self.__name__)
        remedy = "" if frame.is_backward else " `infer` sets an output's shape and dtype."
        for (name, targets), result in zip(frame.outputs.items(), results, strict=True):
            if frame.is_backward and (result is None or not targets):
                continue
            is_list = frame.is_backward and self._signature.tensors[name.removesuffix(GRAD)].is_list
            arrays = list(map(xp.asarray, result if is_list else [result]))
            found, wanted = ([list(x.shape) for x in group] for group in (arrays, targets))
            if result is None or found != wanted:
                given = "None" if result is None else ", ".join(map(str, found))
                raise ValueError(
                    f"{self.__name__} gave {given} for {name}, whose shape must be "
                    f"{', '.join(map(str, wanted))}.{remedy}"
                )
            for target, array in zip(targets, arrays, strict=True):
                is_wanted = not frame.is_backward or is_float(target.dtype)
                if is_wanted and not np.can_cast(array.dtype, target.dtype, "same_kind"):
                    raise ValueError(
                        f"{self.__name__} gave {array.dtype} for {name}, which is {target.dtype}. "
                        f"Convert it with astype.{remedy}"
                    )
                target[...] = array

    def _describe(self, error: Exception) -> str:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__}: {error} (at {place.filename}:{place.lineno})"

    def _arguments(self, inputs: Groups, attributes: Mapping[str, Any]) -> list[Any]:
        given = dict(attributes)
        for name, arity in self._signature.tensors.items():
            given[name] = (
                (inputs[name] if arity.is_list else inputs[name][0]) if inputs[name] else None
            )
        return [given[name] for name in self.__signature__.parameters]


def _restored(recipe: bytes) -> Definition:
    return _PythonOp(*pickle.loads(recipe))


def _check_parameters(op_name: str, role: str, function: Function, given: Sequence[str]) -> None:
    """Arguments go by position, so a name that stands in another's place would get its value."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a compiled function may not state one
        return
    try:
        taken = signature.bind(*given).arguments.items()
        fits = all(name == item for name, item in taken if name in given and isinstance(item, str))
    except TypeError:
        fits = False
    if not fits:
        raise TypeError(
            f"{op_name}: {role} is called with ({', '.join(given)}), in that order, but it takes "
            f"{signature}."
        )


def _one_each(returned: Any, names: Sequence[str], function: str) -> Sequence[Any]:
    if len(names) == 1:
        return [returned]
    if not isinstance(returned, tuple | list) or len(returned) != len(names):
        raise ValueError(f"{function} must return a tuple with one item for each of {names}.")
    return returned


def _as_type(inferred: Any) -> Type:
    try:
        shape, dtype = inferred
        dims = tuple(dim if isinstance(dim, Symbol) else operator.index(dim) for dim in shape)
        return Type(dims, as_dtype(dtype))
    except (TypeError, ValueError):
        raise ValueError(f"infer must give (shape, dtype) for an output, not {inferred}") from None


def _read_only(array: Any) -> Any:
    """An input may be a weight itself. CuPy has no such flag."""
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array
