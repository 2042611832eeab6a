"""`dpt.scan`."""

import functools
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from dpt.autodiff.side_effects import PythonState
from dpt.control_flow.builder import ScanBuilder, Stack
from dpt.control_flow.gradient import Pullback, Tape, leaf
from dpt.control_flow.recorder import BodyRecorder
from dpt.ir.dims import Dim, may_equal, same_shape
from dpt.ir.kinds import is_float
from dpt.ir.op import Type
from dpt.ir.program import Value, describe
from dpt.ops.axes import as_shape
from dpt.ops.casting import clone, convert
from dpt.runtime.nesting import leaves, map_leaves
from dpt.tensor import dtypes
from dpt.tensor.dispatch import _parent, alias, as_tensor, overwrite
from dpt.tensor.mode import mode
from dpt.tensor.provenance import user_line
from dpt.tensor.tensor import Strength, Tensor

Nest: TypeAlias = Any
"""A tensor, None, or tuples, lists and dicts of them to any depth."""


def scan(
    function: Callable[[Nest, Nest], tuple[Nest, Nest]],
    carry: Nest,
    xs: Nest = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    axis: int = 0,
) -> tuple[Nest, Nest]:
    """Loop over sequences with a carried state, as one op whose size does not depend on the length.

    It gives the results, gradients and random numbers of this loop::

        for x in xs:
            carry, y = function(carry, x)
            ys.append(y)
        return carry, dpt.stack(ys)

    But Python runs `function` only to record it, so that cannot read a tensor's elements.

    Args:
        function: Takes the carry and one step of `xs`, and returns the next carry and an output.
            It may use layers and any tensor from outside, and gradients reach those.
        carry: The first state. It keeps its structure, shapes and types from step to step. Like
            `xs` and the output, it is a tensor, None, or tuples, lists and dicts of them.
        xs: The sequences, which all have one length on `axis`.
        length: The number of steps. It is needed only if there are no sequences.
        reverse: Whether to start at the last step. Each output stays at its step's position.
        axis: The axis of time in `xs` and in the stacked outputs: 1 for `[batch, time, ...]`. An
            output with fewer axes than that gets time as its last.

    Returns:
        The last carry, and the outputs of all steps, stacked.

    Example:
        >>> def add(total, x):
        ...     return total + x, total * x
        >>> total, products = dpt.scan(add, dpt.zeros([]), dpt.to_tensor([1.0, 2.0, 3.0]))
        >>> total.item(), products.tolist()
        (6.0, [0.0, 2.0, 9.0])
    """
    if (axis := operator.index(axis)) < 0:
        raise ValueError(f"scan: axis counts from the front, so it cannot be {axis}.")
    firsts, sequences = _tensors(carry, "carry"), _tensors(xs, "xs")
    steps = _length(sequences, length, axis)

    def trace(infers: bool = False) -> _Trace:
        return _Trace(function, (carry, xs), firsts, sequences, axis, infers)

    before, traced = PythonState(function), trace()
    if effect := before.what_changed():
        warnings.warn(
            f"{user_line()}: the function of a scan {effect}, but its Python runs only to record "
            "it, and not at each step. Keep a count in the carry, and draw with dpt's ops.",
            RuntimeWarning,
            stacklevel=2,
        )
    while yielding := traced.weak_carries():
        firsts |= yielding
        traced = trace()
    traced.check_carries()
    results = functools.cache(lambda body: body.apply(steps, bool(reverse)))
    if traced.recorder.has_phases and (outer := mode.recorder):
        # A static program has both, for `clone(for_test=True)`. State that a test does not write
        # stays as it is.
        tested = functools.cache(lambda: results(trace(infers=True)))
        found = {
            key: outer.by_phase(
                lambda key=key: results(traced)[key],  # type: ignore[misc]
                lambda key=key: tested().get(key, key),  # type: ignore[misc]
            )
            for key in (*traced.outputs, *traced.recorder.written)
        }
    else:
        found = results(traced)
    with mode.using(grad_enabled=False):
        for state in traced.recorder.written:
            overwrite(state, found[state])
    return _filled(traced.next_carry, found, "carry"), _filled(traced.output, found, "output")


class _Trace:
    """One recorded run of the function. Its tensors go by their paths, such as "carry[0]"."""

    def __init__(
        self,
        function: Callable[[Nest, Nest], tuple[Nest, Nest]],
        nests: tuple[Nest, Nest],
        firsts: Mapping[str, Tensor],
        sequences: Mapping[str, Tensor],
        axis: int,
        infers: bool,
    ) -> None:
        self.recorder = recorder = BodyRecorder(infers)
        self._firsts, self._sequences, self._axis = dict(firsts), sequences, axis
        self._leaves: dict[str, Tensor] = {}
        self._feeds: dict[str, Value] = {}
        arguments = {}
        for path, x in {**firsts, **sequences}.items():
            shape = x.dims if path in firsts else x.dims[:axis] + x.dims[axis + 1 :]
            feed = self._feeds[path] = recorder.feed(path.partition("[")[0], Type(shape, x.dtype))
            argument = arguments[path] = Tensor(feed, x._strength)
            # A later carry may need a gradient though the first does not.
            is_tracked = is_float(x.dtype) if path in firsts else _parent(x) is not None
            if is_tracked and mode.grad_enabled:
                self._leaves[path] = argument._origin = leaf(feed)
                argument._stop_gradient = False
        with mode.using(recorder=recorder):
            given = _filled(nests[0], arguments, "carry"), _filled(nests[1], arguments, "xs")
            returned = function(*given)
            if not isinstance(returned, tuple | list) or len(returned) != 2:
                raise TypeError(
                    f"{user_line()}: the function of a scan must return a pair (carry, output), in "
                    f"which either may be None, but it returned {_sketch(returned)}."
                )
            self.next_carry, self.output = returned
            outputs = _tensors(self.next_carry, "carry") | _tensors(self.output, "output")
            for path, first in firsts.items():
                if path in outputs and _is_rounding(first, outputs[path]):
                    outputs[path] = convert(outputs[path], first.dtype)
            self.outputs = {path: self._own(y) for path, y in outputs.items()}

    def _own(self, y: Tensor) -> Tensor:
        """A tensor of the body that nobody else holds, whose origin is where its gradient goes."""
        is_from_outside = self.recorder.value_of(y) in self.recorder.captured
        return alias(clone(y) if is_from_outside else y, mode.grad_enabled)

    def weak_carries(self) -> dict[str, Tensor]:
        """Those given as numbers or arrays, in the types that the function turned them into."""
        converted = {}
        for path, first in self._firsts.items():
            following = self.outputs.get(path)
            if following is None or following.dtype == first.dtype:
                continue
            is_counter = first._strength is Strength.NUMBER and not is_float(first.dtype)
            is_firmer = following._strength > first._strength
            yields = is_firmer and (is_float(following.dtype) or is_counter)
            if yields or _is_rounding(following, first):
                converted[path] = convert(first, following.dtype)
                converted[path]._strength = following._strength
        return converted

    def check_carries(self) -> None:
        following = {path: y for path, y in self.outputs.items() if path.startswith("carry")}
        if following.keys() != self._firsts.keys():
            raise ValueError(
                f"{user_line()}: the carry of a scan must keep its structure, but the function was "
                f"given {list(self._firsts)} and returned {list(following)}."
            )
        for path, first in self._firsts.items():
            y = following[path]
            if y.dtype != first.dtype or not same_shape(y.dims, first.dims):
                raise ValueError(
                    f"{user_line()}: the carry of a scan must keep its shape and type, but {path} "
                    f"is {describe(first._data)} at first and {describe(y._data)} after a step."
                )

    def apply(self, length: Dim, reverse: bool) -> dict[str | Tensor, Tensor]:
        """The results by their paths, and the last version of each state that the body writes."""
        recorder, feeds = self.recorder, self._feeds
        values = {path: recorder.value_of(y) for path, y in self.outputs.items()}
        captured = {feed: alias(x, False) for feed, x in recorder.captured.items()}
        states = {state: recorder.feed_for(state) for state in recorder.written}
        carries = {feeds[path]: (x, values[path]) for path, x in self._firsts.items()}
        carries |= {feed: (captured[feed], recorder.written[x]) for x, feed in states.items()}
        sequences = {feeds[path]: Stack(x, self._axis) for path, x in self._sequences.items()}
        builder = ScanBuilder(recorder.program, carries, sequences, captured)
        builder.check(recorder.program)
        stacked = {path: y for path, y in self.outputs.items() if path not in self._firsts}
        axes = {path: min(self._axis, y.ndim) for path, y in stacked.items()}
        stacks = {path: builder.stack(values[path], axis) for path, axis in axes.items()}

        tape = Tape(recorder, (y._origin for y in self.outputs.values()))
        given = {**self._firsts, **self._sequences}
        sources = [(given[path], _parent(given[path])) for path in self._leaves]
        sources += [(captured[recorder.value_of(x)], vertex) for vertex, x in tape.outside.items()]
        needs_gradient = any(vertex is not None for _, vertex in sources)
        for residual in (*carries, *tape.residuals(builder)) if needs_gradient else ():
            builder.stack(residual, 0)
        with mode.using(grad_enabled=False):
            lasts = builder.apply(length, reverse)
            found = {path: lasts[feeds[path]] for path in self._firsts}
            found |= {path: alias(stack(), False) for path, stack in stacks.items()}
        for path, result in found.items():
            result._strength = self.outputs[path]._strength

        carried = [path for path in self._leaves if path in self._firsts]
        tracked = [*carried, *(path for path, y in stacked.items() if y._origin is not None)]
        if needs_gradient and tracked:
            outputs = [(self.outputs[path], axes.get(path)) for path in tracked]
            inputs = [(x, None if p in carried else self._axis) for p, x in self._leaves.items()]
            inputs += [(x, None) for x in tape.outside.values()]
            pullback = Pullback(recorder, length, reverse, outputs, inputs, len(carried))
            constants = {feed: x for feed, x in captured.items() if feed not in carries}
            pullback.attach([found[path] for path in tracked], sources, builder.stacks, constants)
        return {**found, **{state: lasts[feed] for state, feed in states.items()}}  # type: ignore[dict-item]


def _is_rounding(wide: Tensor, narrow: Tensor) -> bool:
    """Whether the types differ as `auto_cast` makes them. A carry then keeps the wider."""
    return bool(mode.precision) and (wide.dtype, narrow.dtype) == (dtypes.float32, mode.precision)


def _opens(record: object) -> bool:
    return True


def _tensors(nest: Nest, name: str) -> dict[str, Tensor]:
    found = leaves(nest, _opens)
    return {name + path: as_tensor(x) for path, x in found.items() if x is not None}


def _filled(nest: Nest, tensors: Mapping[Any, Tensor], name: str) -> Nest:
    return map_leaves(lambda x, path: None if x is None else tensors[path], nest, name, _opens)


def _sketch(returned: object) -> str:
    if isinstance(returned, tuple | list):
        return f"{len(returned)} items"
    return f"one {type(returned).__name__}"


def _length(sequences: Mapping[str, Tensor], length: int | None, axis: int) -> Dim:
    lengths = {} if length is None else {"length": as_shape([length])[0]}
    for path, x in sequences.items():
        if x.ndim <= axis:
            raise ValueError(f"scan: {path} has shape {x.shape}, so it has no axis {axis} of time.")
        lengths[path] = x.dims[axis]
    if not lengths:
        raise ValueError("scan needs sequences in xs, or else a length.")
    steps = min(lengths.values(), key=lambda dim: not isinstance(dim, int))
    if not all(may_equal(steps, dim) for dim in lengths.values()):
        raise ValueError(f"scan needs one length on axis {axis}, but got {lengths}.")
    return steps
