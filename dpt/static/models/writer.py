"""Cuts a recorded program down to what inference needs, and puts that in the saved form."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dpt.ir.body import Body
from dpt.ir.dims import Symbol
from dpt.ir.op import Typed
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FEED, LOAD, STORE
from dpt.ops.checks import REQUIRE
from dpt.ops.scan import SCAN, narrowed
from dpt.static.models.format import FORMAT, VERSION, ModelError, Saved, can_be_saved
from dpt.static.recorder import StaticRecorder
from dpt.static.request import variable_of
from dpt.tensor.ragged import token_count
from dpt.tensor.tensor import Tensor

_COUNTER = "random_counter"


def saved_form(
    recorder: StaticRecorder, feeds: Sequence[Tensor], fetches: Mapping[str, Tensor]
) -> Saved:
    inferring = recorder.without_training()

    def value_of(variable: Tensor) -> Value:
        data = variable._data
        if isinstance(data, Value) and data in recorder.values and data not in inferring.values:
            raise ModelError(f"{variable.name!r} exists only in training, so it cannot be saved.")
        return variable_of(inferring, variable)

    writer = _Writer(inferring)
    for feed in feeds:
        lengths = None if feed._lengths is None else value_of(feed._lengths)
        writer.add_input(feed.name, value_of(feed), lengths)
    outputs = {name: value_of(variable) for name, variable in fetches.items()}
    return writer.finish(_needed(inferring.program, writer.numbers, [*outputs.values()]), outputs)


def _needed(program: Program, fed: Collection[Value], results: Collection[Value]) -> Program:
    """What leads to the results, the checks on what they use, and the random counter's advance."""
    producers, measurers = program.producers(), program.measurers()

    def ancestry(values: Iterable[Value], known: Collection[Operation] = ()) -> set[Operation]:
        found, waiting = set(), list(values)
        while waiting:
            value = waiting.pop()
            if value not in fed and (producer := producers[value]) not in found:
                found.add(producer)
                waiting += () if producer in known else producer.inputs
                waiting += [measurers[x].outputs[0] for x in measurers.keys() & producer.symbols]
        return found

    kept = ancestry(results)
    used = {value for operation in kept for value in operation.inputs}
    # The checks of a body come after its scan, and read stacks that nothing else does.
    used |= {value for operation in kept if operation.op is SCAN for value in operation.outputs}
    for check in program.of(REQUIRE):
        if not used.isdisjoint(check.inputs):
            more = ancestry(check.outputs, kept)
            kept |= set() if any(operation.op is FEED for operation in more) else more
    if any(x.op is LOAD and x.attrs["name"] == _COUNTER for x in kept):
        for store in [x for x in program.of(STORE) if x.attrs["name"] == _COUNTER][-1:]:
            kept |= {store, *ancestry(store.inputs, kept)}

    needed = Program(operation for operation in program if operation in kept)
    if missing := list(dict.fromkeys(feed.attrs["name"] for feed in needed.of(FEED))):
        raise ModelError(f"The fetches also depend on the inputs {missing}. Add them to feed_vars.")
    return Program(reversed([*_without_residuals(needed, results)]))


def _without_residuals(program: Program, results: Collection[Value]) -> Iterator[Operation]:
    """From the last operation to the first, with no stacks that only a gradient would read."""
    read = set(results)
    for operation in reversed(program.operations):
        operation = narrowed(operation, read) if operation.op is SCAN else operation
        read.update(operation.inputs)
        yield operation


class _Writer:
    def __init__(self, recorder: StaticRecorder) -> None:
        self.numbers: dict[Value, int] = {}
        self._recorder = recorder
        self._next_number = itertools.count()
        self._inputs: dict[str, dict[str, Any]] = {}
        self._weights: dict[str, np.ndarray] = {}
        self._sizes: dict[object, str] = {}
        """The sizes that the model's inputs bind, with their names in the file."""
        self._fed_sizes = {dim for feed in recorder.program.of(FEED) for dim in feed.output.shape}

    def add_input(self, name: str, value: Value, lengths: Value | None) -> None:
        if name in self._inputs:
            raise ModelError(f"Two of the model's inputs are named {name!r}.")
        sizes = {f"{name}.{axis}": dim for axis, dim in enumerate(value.shape)}
        if lengths is not None:
            sizes[token_count(name).name] = sizes.pop(f"{name}.0")
            sizes[f"{name}.samples"] = lengths.shape[0]
        for size, dim in sizes.items():
            self._sizes.setdefault(dim, size)
        self._inputs[name] = {"name": name, **_type(value), "ragged": lengths is not None}
        self._number([value] if lengths is None else [value, lengths])

    def finish(self, program: Program, outputs: Mapping[str, Value]) -> Saved:
        for load in program.of(LOAD):
            self._add_weight(name := load.attrs["name"], self._recorder.state[name]._data.read())  # type: ignore[union-attr]
        operations = list(map(self._operation, program))
        document = {
            "format": FORMAT,
            "version": VERSION if program.of(SCAN) else 1,
            "inputs": list(self._inputs.values()),
            "weights": [{"name": name, **_type(array)} for name, array in self._weights.items()],
            "operations": operations,
            "outputs": [{"name": name, "value": self.numbers[x]} for name, x in outputs.items()],
        }
        return Saved(document, self._weights)

    def _number(self, values: Iterable[Value]) -> None:
        for value in values:
            self.numbers.setdefault(value, next(self._next_number))

    def _add_weight(self, name: str, array: np.ndarray) -> str:
        while name in self._weights:
            name += "'"
        self._weights[name] = np.asarray(array, order="C")  # safetensors ignores strides
        return name

    def _operation(self, operation: Operation) -> dict[str, Any]:
        if operation.op not in (LOAD, STORE) and not can_be_saved(operation.op):
            raise ModelError(f"The op {operation.type!r} at {operation.source} cannot be saved.")
        entry = {
            "op": operation.type,
            "inputs": [self.numbers[value] for value in operation.inputs],
            "attributes": {key: self._encoded(x, operation) for key, x in operation.attrs.items()},
            "outputs": list(map(_type, operation.outputs)),
        }
        self._number(operation.outputs)
        return entry

    def _body(self, body: Body, operation: Operation) -> dict[str, Any]:
        """It numbers its values afresh."""
        outer = self.numbers, self._next_number
        self.numbers, self._next_number = {}, itertools.count()
        self._number(body.inputs)
        entry = {
            "inputs": [
                {"dtype": x.dtype.name, "sizes": self._encoded(x.shape, operation)}
                for x in body.inputs
            ],
            "operations": list(map(self._operation, body.work)),
            "outputs": [self.numbers[value] for value in body.outputs],
        }
        self.numbers, self._next_number = outer
        return entry

    def _encoded(self, item: Any, operation: Operation) -> Any:
        item = item.item() if isinstance(item, np.generic) else item
        if isinstance(item, float) and not math.isfinite(item):
            return {"float": str(item)}
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, tuple | list):
            return [self._encoded(part, operation) for part in item]
        if isinstance(item, np.dtype):
            return {"dtype": item.name}
        if isinstance(item, np.ndarray):
            return {"array": self._add_weight(f"constant.{len(self._weights)}", item)}
        if isinstance(item, Body):
            return {"body": self._body(item, operation)}
        if not isinstance(item, Symbol):
            raise ModelError(
                f"The op {operation.type!r} at {operation.source} has an attribute of type "
                f"{type(item).__name__}, which cannot be saved. Use numbers, text, lists or arrays."
            )
        if item in self._sizes:
            return {"size": self._sizes[item]}
        if item.operands:
            return {"function": item.name, "of": self._encoded(item.operands, operation)}
        if item in self._fed_sizes:
            raise ModelError(
                f"The op {operation.type!r} at {operation.source} needs the size {item}, which no "
                "feed has as an axis. Add a variable that has it to feed_vars."
            )
        return {"size": item.name}


def _type(typed: Typed) -> dict[str, Any]:
    shape = [None if isinstance(dim, Symbol) else int(dim) for dim in typed.shape]
    return {"dtype": typed.dtype.name, "shape": shape}
