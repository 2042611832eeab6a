"""Checks on the elements of tensors. In a step they run before any state is written."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dpt.ir.dims import Dim, Symbol, same_shape
from dpt.ir.op import Cut, Draw, DType, Op, Sample, Type, Typed
from dpt.ops.casting import convert
from dpt.ops.reductions import sum
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.provenance import user_line
from dpt.tensor.tensor import Tensor, method

TEXT = "{text}"
"""In the message of a check that `reads_note`, stands for the first note that is not blank."""


class DataError(ValueError, IndexError):
    """The data broke a rule, such as a label that names no class. No state was changed."""

    source = ""


def reads_note(bad: Typed, values: Typed) -> bool:
    """Whether a check's values are rows of UTF-8 bytes, and not one number for each flag."""
    return len(values.shape) > len(bad.shape)


def _raise_on_failure(
    xp: Any, failures: Any, bad: Any, values: Any, message: str, error: type[DataError] = DataError
) -> Any:
    if failures and reads_note(bad, values):
        notes = [bytes(row).partition(b"\0")[0] for row in values.tolist()]
        raise error(
            message.removesuffix(TEXT) + next(filter(None, notes), b"").decode(errors="replace")
        )
    if failures:
        raise error(message.replace("{}", str(values[bad][0].item()), 1))
    return failures


def _checked(
    failures: Typed, bad: Typed, values: Typed, message: str, error: object = DataError
) -> Type:
    if not (isinstance(error, type) and issubclass(error, DataError)):
        raise ValueError("its error must be a class")  # so no file can give one
    is_text = reads_note(bad, values)
    if is_text and (len(values.shape), values.dtype) != (2, dtypes.uint8):
        raise ValueError("it takes text as rows of bytes")
    shape = values.shape[:1] if is_text else values.shape
    if failures.shape or bad.dtype != dtypes.bool_ or not same_shape(bad.shape, shape):
        raise ValueError("it takes a count, a mask, and values of the mask's shape")
    return Type((), failures.dtype)


def _cuts(result: Typed, failures: Typed, bad: Typed, values: Typed, **attrs: Any) -> Iterator[Cut]:
    for axis in range(len(bad.shape)):
        yield Cut((None, axis, axis), None)


REQUIRE = Op(
    "require",
    _checked,
    _raise_on_failure,
    cuts=_cuts,
    effect=True,
    waits=True,
    onnx=lambda graph, y, failures, bad, values, message: graph.require_zero(failures),
    samples=[Sample(Draw((), 0, 0), Draw((5,), 0, 1, bool), Draw((5,)), message="{}")],
)

NOTE_BYTES = 1024
_NOTE = Type((1, NOTE_BYTES), dtypes.uint8)
BLANK_NOTE = Op(
    "blank_note",
    lambda: [_NOTE],
    lambda xp: [xp.zeros(*_NOTE)],
    several=True,  # which also keeps it from being folded: each run needs a fresh one
    onnx=lambda graph, notes: [np.zeros(*_NOTE)],  # so that an error names only the user's op
    samples=[Sample()],
)
"""Where a custom op writes why it failed, for a check to read."""


def forbid(bad: Tensor, values: Tensor, message: str, model_dtype: DType, **attrs: Any) -> None:
    """Raise if `bad` holds anywhere, with the first such element of `values` in the message's {}.

    Failures are counted in the model's float type, so the count rides in a bucket of its sums.
    """
    failures = sum(convert(bad, np.promote_types(model_dtype, dtypes.float32)))
    try:
        apply(REQUIRE, failures, bad, values, message=message, **attrs)
    except DataError as error:
        name_line(error, user_line())
        raise


def name_line(error: Exception, source: str) -> None:
    """Say which of the user's lines an op came from. A program's run has no traceback to it."""
    if not isinstance(error, DataError):
        error.add_note(f"The op that failed is at {source}")
    elif not error.source:  # a GPU may report an earlier step's failure here
        error.source, error.args = source, (f"{error} (at {source})",)


def require_option(is_good: bool | Tensor, option: float | Tensor, message: str) -> None:
    """For a number that is a tensor when it is a step's argument. It goes in the message's {}."""
    if isinstance(is_good, Tensor) and isinstance(option, Tensor):
        forbid(~is_good, option, message, dtypes.as_dtype(None))
    elif not is_good:
        raise ValueError(message.format(option))


@method()
def _require_elements(x: Tensor, name: str, count: Dim) -> None:
    """For a reduction of `count` elements that has no result for none."""
    if isinstance(count, Symbol):
        size = as_tensor(count)
        forbid(size == 0, size, f"{name}: the tensor has no elements on that axis.", x.dtype)
    elif count == 0:
        raise ValueError(f"{name}: a tensor of shape {x.shape} has no elements on that axis.")
