"""What a step's Python sees of a size that depends on the data."""

import numbers
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from dpt.ir.dims import Dim, Symbol
from dpt.tensor.call_sites import is_in


def _stays_counted(arithmetic: Callable[[Symbol, Dim], Dim]) -> Any:
    def compute(size: Symbol, other: Dim) -> Dim:
        result = arithmetic(size, other)
        return CountedSize(result.name, result.operands) if isinstance(result, Symbol) else result

    return compute


class CountedSize(Symbol):
    """Ops take it as the symbol that it equals. The user's own test of it would hold for ever."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Symbol):
            return (self.name, self.operands) == (other.name, other.operands)
        if isinstance(other, numbers.Real) and not is_in(sys._getframe(1)):
            self._refuse()
        return NotImplemented

    def __bool__(self) -> bool:
        return is_in(sys._getframe(1)) or self._refuse()

    def _refuse(self, other: object = None) -> NoReturn:
        raise TypeError(
            "This size depends on the data, so Python cannot test it while a step is traced. "
            "Compute with x.numel() and dpt.where, or use @dpt.data_parallel(trace=False)."
        )

    __hash__ = Symbol.__hash__
    __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = _stays_counted(Symbol.__add__)
    __mul__ = __rmul__ = _stays_counted(Symbol.__mul__)
    __sub__, __rsub__ = _stays_counted(Symbol.__sub__), _stays_counted(Symbol.__rsub__)
    __floordiv__ = _stays_counted(Symbol.__floordiv__)
    __rfloordiv__ = _stays_counted(Symbol.__rfloordiv__)
