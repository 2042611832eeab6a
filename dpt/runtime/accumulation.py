"""Gradients that stay with the workers between calls, each with its own term of the sum.

The terms are state with a first axis for the shards, along which it is sharded. So a step adds to
them with no collective, and their sum is an ordinary partial one, taken where it is needed.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from dpt.ir.roles import Role
from dpt.ops.terms import TERMS
from dpt.tensor.dispatch import apply, overwrite
from dpt.tensor.mode import mode
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Strength, Tensor

_serials = itertools.count()


class DeferredGradient(Tensor):
    """A gradient whose sum is taken if code outside steps comes to use it."""

    take_sum: ClassVar[Callable[[Tensor], Storage]]
    """Of terms, as a step of its own. The driver provides it."""

    def __init__(self, terms: Tensor) -> None:
        self.terms, self._strength = terms, Strength.TENSOR
        self.serial = next(_serials)
        """Tells it from an earlier one without a collective."""

    dims = property(lambda self: self.terms.dims[1:])
    dtype = property(lambda self: self.terms.dtype)

    @functools.cached_property
    def _data(self) -> Any:  # type: ignore[override]
        with mode.using(recorder=None):
            return DeferredGradient.take_sum(self.terms)


def deferred_terms(tensor: Tensor) -> Tensor | None:
    """Those of its gradient, unless their sum has been taken."""
    gradient = tensor._grad
    if isinstance(gradient, DeferredGradient) and "_data" not in vars(gradient):
        return gradient.terms
    return None


def keep_terms(tensor: Tensor, gradient: Tensor, count: int) -> Tensor:
    """Have the step that is being traced store the tensor's gradient as `count` terms."""
    terms, shape = tensor._gradient_terms, (count, *tensor.shape)
    if terms is None or (terms.dims, terms.dtype) != (shape, gradient.dtype):
        terms = tensor._gradient_terms = Tensor(Storage.blank(shape, gradient.dtype))
        terms._name, terms._role = f"{tensor.name}@TERMS", Role.GRADIENT_TERMS
        terms.persistable = True
    overwrite(terms, apply(TERMS, gradient, count=count))
    return terms


def probe(terms: Iterable[Tensor]) -> Tensor:
    """A sum that needs them all, so that a collective comes between them and the update.

    What follows a step's last collective must be the same on all workers, since they divide it.
    """
    firsts = [x.reshape([x.shape[0], x.size // x.shape[0]])[:, :1].sum() for x in terms]
    return functools.reduce(operator.add, firsts)


def defer_gradient(tensor: Tensor, terms: Tensor) -> None:
    tensor._grad = DeferredGradient(terms)
