"""Warns of a write that changed a copy when it seems meant for the tensor behind the copy."""

import warnings
import weakref
from types import FrameType

from dpt.tensor.provenance import user_line


class UnreadWrite:
    """A write to a copy that nothing has read since. It warns if the copy is dropped like that."""

    def __init__(self, copy: object, writer: FrameType, watchers: "set[UnreadWrite]") -> None:
        """It stays among the `watchers` of the tensor behind the copy until it is settled."""
        self._file, self._line = writer.f_code.co_filename, writer.f_lineno
        self._module = str(writer.f_globals.get("__name__"))
        self._registry = writer.f_globals.setdefault("__warningregistry__", {})
        self._finalizer = weakref.finalize(copy, self.warn, "nothing read the copy afterwards")
        self._watchers = watchers
        watchers.add(self)

    def settle(self) -> None:
        self._finalizer.detach()
        self._watchers.discard(self)

    def warn_of_use(self) -> None:
        self.warn(f"{user_line()} then uses the unchanged tensor")

    def warn(self, evidence: str) -> None:
        self.settle()
        message = (
            f"This write changed a copy, not the tensor that it was taken from, and {evidence}. "
            "A slice, reshape or detach() is a copy once it is named, stored or passed on. To "
            "change the tensor, write in one statement, as in `x[0][1] = 5` or "
            "`x.detach().zero_()`. If a copy is meant, take it with clone()."
        )
        warnings.warn_explicit(
            message, RuntimeWarning, self._file, self._line, self._module, self._registry
        )
