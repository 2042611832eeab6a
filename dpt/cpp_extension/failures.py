"""How an exception in one shard of a custom op stops the step on all workers.

Raising at once would leave the others waiting. So the op takes a blank note as a hidden input and
gives a count of failures as a hidden result. A shard that fails counts 1 and writes its message on
its worker's note, and a check on the total reads the notes before any state is written.
"""

from typing import Any

import numpy as np

from dpt.ir.op import Op
from dpt.ops.checks import BLANK_NOTE, REQUIRE, TEXT
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, apply_all, constant
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor


def apply_checked(op: Op, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
    """Eager code has nobody to wait for. Its note has no room, which tells the kernel to raise."""
    note = apply(BLANK_NOTE) if mode.recorder else constant([], dtypes.uint8)
    *results, failures = apply_all(op, *inputs, note, **attrs)
    if mode.recorder:
        apply(REQUIRE, failures, constant([True], dtypes.bool_), note, message=f"{op}: {TEXT}")
    return results


def write_note(xp: Any, note: Any, message: str) -> None:
    """The first shard's message stays."""
    if not note.any():
        text = message.encode(errors="replace")[: note.size - 1].ljust(note.size, b"\0")
        note[...] = xp.asarray(np.frombuffer(text, np.uint8))
