"""Functions whose gradient the user writes, in tensor ops."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpt.autodiff.hooks import fitted_gradient
from dpt.autodiff.side_effects import definition_of
from dpt.ir.op import Op
from dpt.ops.assignment import assign
from dpt.ops.creation import zeros_like
from dpt.tensor.dispatch import _parent, alias, link, operand_of
from dpt.tensor.foreign import is_array
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Node, Strength, Tensor

# Never run: it is the op of the Node that leads from a forward's results to its arguments.
_PY_LAYER = Op("py_layer", several=True, pullback=lambda gs, ys, *xs, call: call.pull(gs, ys, xs))


class PyLayerContext:
    """What a `PyLayer`'s `forward` leaves for its `backward`. It takes any other attribute too."""

    _saved: Sequence[Any] = ()
    _non_differentiable: Sequence[Tensor] = ()
    _materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors, as they are when `forward` returns. A second call replaces them."""
        self._saved = tensors

    def saved_tensor(self) -> tuple[Any, ...]:
        """The tensors given to `save_for_backward`."""
        return tuple(self._saved)

    def mark_non_differentiable(self, *args: Tensor) -> None:
        """Say that these results have no gradient. `backward` still has an argument for each."""
        self._non_differentiable = args

    def mark_not_inplace(self, *args: Tensor) -> None:
        """Say that these arguments come back as new tensors, which unchanged ones always do."""

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None and not zeros for a result that was not used."""
        self._materializes = value


class PyLayer:
    """A function with a gradient of its own: subclass it, and call `apply`.

    Both methods are static, are written for the whole batch, and are traced like the code that
    calls them.

    Example:
        >>> class Round(dpt.autograd.PyLayer):
        ...     @staticmethod
        ...     def forward(ctx, x):
        ...         ctx.save_for_backward(x)
        ...         return x.round()
        ...
        ...     @staticmethod
        ...     def backward(ctx, gradient):
        ...         (x,) = ctx.saved_tensor()
        ...         return dpt.where(x.abs() <= 1, gradient, 0)
        >>> x = dpt.to_tensor([0.7, 1.8], stop_gradient=False)
        >>> Round.apply(x).sum().backward()
        >>> x.grad.tolist()
        [1.0, 0.0]
    """

    @staticmethod
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        """Return a tensor, or a tuple or list of results. It runs under `no_grad`."""
        raise NotImplementedError("A PyLayer must define forward(ctx, ...).")

    @staticmethod
    def backward(ctx: Any, *args: Any) -> Any:
        """From a gradient for each tensor result, return one, or None, for each tensor argument."""
        raise NotImplementedError("A PyLayer must define backward(ctx, ...).")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Call `forward` with a new context and these arguments, and return its results."""
        return _Call(cls, [*args, *kwargs.values()]).push(args, kwargs)


class _Call:
    def __init__(self, layer: type[PyLayer], arguments: list[Any]) -> None:
        self._layer, self._context = layer, PyLayerContext()
        for argument in arguments:
            self._refuse_nesting(argument, "an argument")
        self._ranks = list(map(_rank, arguments))
        self._counts = [len(_tensors_in(x)) if _is_listed(x) else None for x in arguments]
        self._is_tensor = [bool(_tensors_in(x)) for x in arguments]
        self._saved_results: dict[int, int] = {}
        """For the saved tensors that are results, their positions among those."""

    def push(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = [x for argument in (*args, *kwargs.values()) for x in _tensors_in(argument)]
        before = [alias(x, mode.grad_enabled) for x in inputs]
        with mode.using(grad_enabled=False):
            returned = self._layer.forward(self._context, *args, **kwargs)
        self._refuse_nesting(returned, "a result")
        given = _tensors_in(returned)
        results = [_with_lengths(alias(x, is_tracked=False), x) for x in given]
        if any(x._origin is not None for x in before) and results:
            self._link(given, results, before)
        for position, x in enumerate(given):
            for argument, old in zip(inputs, before, strict=True):
                if x is argument and not x.is_leaf and operand_of(x) is not operand_of(old):
                    results[position] = assign(results[position], x)  # it was changed in place
        if not isinstance(returned, tuple | list):
            return results[0] if results else returned
        fresh = iter(results)
        items = [next(fresh) if isinstance(x, Tensor) else x for x in returned]
        return returned._make(items) if hasattr(returned, "_make") else type(returned)(items)

    def _link(self, given: list[Tensor], results: list[Tensor], inputs: list[Tensor]) -> None:
        context, places = self._context, {id(x): i for i, x in enumerate(given)}
        held = tuple(map(operand_of, results + inputs))
        parents = tuple(x._origin for x in inputs)
        link(results, Node(_PY_LAYER, {"call": self}, held, parents, None))
        stopped = set(map(id, context._non_differentiable))
        for x, result in zip(given, results, strict=True):
            if id(x) in stopped:
                result._origin, result._stop_gradient = None, True
        for position, x in enumerate(context._saved):
            if id(x) in places and id(x) not in stopped and _parent(x) is None:
                self._saved_results[position] = places[id(x)]
        context._non_differentiable = ()
        self._saved = [_snapshot(x) for x in context._saved]

    def pull(
        self, gradients: list[Tensor | None], results: list[Tensor], inputs: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The tensors are linked to the graph, so that `backward` has a gradient in its turn."""
        context, places = self._context, self._saved_results
        context._saved = [
            results[places[i]] if i in places else _snapshot(x) for i, x in enumerate(self._saved)
        ]
        given = [
            zeros_like(y) if g is None and context._materializes else _snapshot(g)
            for g, y in zip(gradients, results, strict=True)
        ]
        returned = self._layer.backward(context, *given)
        context._saved = ()  # the results lead back to this call, and the cycle would hold memory
        giver = f"{self._layer.__name__}.backward, at {definition_of(self._layer.backward)},"
        return [
            None if g is None or x.stop_gradient else fitted_gradient(g, x, giver)
            for g, x in zip(self._by_input(returned, giver), inputs, strict=True)
        ]

    def _by_input(self, returned: Any, giver: str) -> Iterator[Any]:
        """Arrays and floats are tensors only in a step, so they may be counted or left out."""
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        positions = range(len(self._ranks))
        tensors = [i for i in positions if self._is_tensor[i]]
        if [self._counts[i] for i in tensors] == [len(gradients)] and not _is_listed(gradients[0]):
            gradients = [gradients]  # those of the only list
        choices = [tensors] + [
            [i for i in positions if self._ranks[i] >= least] for least in (*Strength, _OTHER)
        ]
        chosen = next((x for x in choices if len(x) == len(gradients)), None)
        if chosen is None:
            raise ValueError(
                f"{giver} gave {len(gradients)} gradients, but forward took {len(tensors)} "
                "tensors. Return one for each, in order, with None for those that have none."
            )
        found = dict(zip(chosen, gradients, strict=True))
        for position in tensors:
            gradient, count = found.get(position), self._counts[position]
            if count is None or gradient is None:
                yield from [gradient] * (count or 1)
            elif _is_listed(gradient) and len(gradient) == count:
                yield from gradient
            else:
                raise ValueError(f"{giver} must give a list of {count} for the list of tensors.")

    def _refuse_nesting(self, item: Any, what: str) -> None:
        inner = item.values() if isinstance(item, dict) else item if _is_listed(item) else ()
        is_hidden = isinstance(item, dict)
        for x in _leaves(x for x in inner if is_hidden or not isinstance(x, Tensor)):
            if isinstance(x, Tensor) and (what == "a result" or _parent(x) is not None):
                raise TypeError(
                    f"{self._layer.__name__}.forward has a tensor nested in {what}, where no "
                    "gradient can reach it. Use tensors, or one tuple or list of them."
                )


_OTHER = -1


def _rank(argument: Any) -> int:
    """The same for an array or a float as for the tensor that it is in a step."""
    if tensors := _tensors_in(argument):
        return max(x._strength if _parent(x) is None else Strength.TENSOR for x in tensors)
    if isinstance(argument, float | np.floating):
        return Strength.NUMBER
    return Strength.ARRAY if is_array(argument) else _OTHER


def _is_listed(item: Any) -> bool:
    return isinstance(item, tuple | list)


def _tensors_in(item: Any) -> list[Tensor]:
    return [x for x in (item if _is_listed(item) else [item]) if isinstance(x, Tensor)]


def _leaves(items: Any) -> Iterator[Any]:
    for item in items:
        if isinstance(item, dict) or _is_listed(item):
            yield from _leaves(item.values() if isinstance(item, dict) else item)
        else:
            yield item


def _snapshot(item: Any) -> Any:
    return _with_lengths(alias(item, is_tracked=True), item) if isinstance(item, Tensor) else item


def _with_lengths(x: Tensor, source: Tensor) -> Tensor:
    x._lengths = source._lengths
    return x
