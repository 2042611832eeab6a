"""`check_output` and `check_grad` as a unittest class, in the manner of Paddle's."""

import functools
import inspect
import unittest
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

import dpt
from dpt.testing.cases import choices
from dpt.testing.closeness import Limit
from dpt.testing.gradients import check_grad
from dpt.testing.modes import USUAL_MODES, Places
from dpt.testing.outputs import check_output


class OpTest(unittest.TestCase):
    """A test case that checks an op's results and gradients, in the style of Paddle's.

    Set the attributes in the class or in `setUp`, and call the checks from test methods.

    Attributes:
        python_api: The function to check.
        inputs: Its array arguments, by name.
        attrs: Its other keyword arguments.
        dtypes: As in `check_output`.
        places: As in `check_output`.
        modes: As in `check_output`.
    """

    python_api: Callable[..., Any] | None = None
    op_type: str = ""
    """In place of `python_api`, the name of one of dpt's functions."""
    inputs: Mapping[str, Any]
    attrs: Mapping[str, Any] | None = None
    outputs: Mapping[str, Any] | None = None
    """The expected results by name, in order."""
    reference: Callable[..., Any] | None = None
    """In place of `outputs`, a NumPy function that computes them."""
    dtypes: Sequence[DTypeLike | None] | None = None
    places: Places = None
    modes: Sequence[str] = USUAL_MODES

    def check_output(self, atol: Limit = None, rtol: Limit = None) -> None:
        """Fail unless the results are the expected ones, on each of `places`."""
        self.check_output_with_place(self.places, atol, rtol)

    def check_output_with_place(
        self, place: Places, atol: Limit = None, rtol: Limit = None
    ) -> None:
        """`check_output` on one place."""
        expected = self._unbound(self.reference) or self.outputs
        if not expected:
            raise ValueError(f"Set outputs or reference in {type(self).__name__}.setUp.")
        options = self._options(place)
        check_output(self._function(), self.inputs, expected, atol=atol, rtol=rtol, **options)

    def check_grad(
        self,
        inputs_to_check: Sequence[str] | None = None,
        output_names: str | Sequence[str] | None = None,
        **limits: Any,
    ) -> None:
        """Fail unless the gradients agree with finite differences, on each of `places`.

        `limits` are the keyword arguments of `check_grad_with_place`.
        """
        self.check_grad_with_place(self.places, inputs_to_check, output_names, **limits)

    def check_grad_with_place(
        self,
        place: Places,
        inputs_to_check: Sequence[str] | None = None,
        output_names: str | Sequence[str] | None = None,
        *,
        numeric_grad_delta: float = 1e-6,
        max_relative_error: Limit = None,
        atol: Limit = None,
    ) -> None:
        """`check_grad` on one place, for the inputs and outputs that are named, or for all."""
        reference = self._unbound(self.reference)
        check_grad(
            self._picking(self._function(), output_names),
            self.inputs,
            inputs_to_check,
            reference=reference and self._picking(reference, output_names),
            rtol=max_relative_error,
            atol=atol,
            delta=numeric_grad_delta,
            **self._options(place),
        )

    def _options(self, places: Places) -> dict[str, Any]:
        return {"attrs": self.attrs, "dtypes": self.dtypes, "places": places, "modes": self.modes}

    def _function(self) -> Callable[..., Any]:
        if self.python_api is not None:
            return self._unbound(self.python_api)
        for module in (dpt, dpt.nn.functional, dpt.linalg):
            if self.op_type in module.__all__:
                return getattr(module, self.op_type)
        raise ValueError(
            f"dpt has no function named {self.op_type!r}. Set python_api to the function to test."
        )

    def _unbound(self, function: Any) -> Any:
        """Python makes a method of `python_api = dpt.tanh` in a class, though it takes no self."""
        if inspect.ismethod(function) and function.__self__ is self:
            takes_self = list(inspect.signature(function.__func__).parameters)[:1] == ["self"]
            return function if takes_self else function.__func__
        return function

    def _picking(
        self, function: Callable[..., Any], output_names: str | Sequence[str] | None
    ) -> Callable[..., Any]:
        """`function`, but returning only those results."""
        if output_names is None:
            return function
        known, names = list(self.outputs or ()), choices("output_names", output_names)
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"There is no output {unknown[0]!r}; `outputs` names {known}.")

        @functools.wraps(function)
        def picked(*arguments: Any, **keywords: Any) -> dict[str, Any]:
            results = function(*arguments, **keywords)
            if not isinstance(results, Mapping):
                results = dict(zip(known, results if len(known) > 1 else [results], strict=True))
            return {name: results[name] for name in names}

        return picked
