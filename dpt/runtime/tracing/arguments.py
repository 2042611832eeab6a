"""Sorts a call's arguments into what is fed at run time and what selects a trace."""

import dis
import enum
import functools
import gc
import inspect
import pathlib
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from dpt.ir.placement import Sharded, split_evenly
from dpt.runtime.feeds import Feed, ShardedBatch, feed_of
from dpt.runtime.nesting import contents, has_rows, holds, is_batch, is_named_tuple, is_sequence
from dpt.runtime.records import is_record, parts_of
from dpt.runtime.tracing.watched import Watch
from dpt.tensor import dtypes
from dpt.tensor.foreign import as_array, is_array
from dpt.tensor.mode import mode
from dpt.tensor.ragged import Ragged, is_ragged
from dpt.tensor.tensor import Tensor

_BY_VALUE = (
    *(bool, int, str, bytes, type(None), range),
    *(enum.Enum, np.generic, np.dtype, pathlib.PurePath),
)
_MOST_KNOWN_OBJECTS = 32


class Identity:
    """An argument that selects a trace by being the very same object, such as a model."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.item is self.item


class Usage:
    """What earlier calls of a function showed about how it uses its arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = inspect.unwrap(function)
        self.read_metadata: set[int] = set()
        """Which of a call's lists of metadata the body reads, by position among them."""
        self.unfed_layouts: set[Hashable] = set()
        """Of records whose arrays the body needs as they are, and not as tensors."""
        self.has_warned = False
        """That no input is split."""
        self._objects: dict[int, object] = {}

    def takes_as_batch(self, record: object) -> bool:
        if id(record) in self._objects:
            return False
        if self._is_captured(record) or not is_batch(record):
            self.take_as_object(record)  # a large vocabulary is not searched at every call
            return False
        return not (self.unfed_layouts and layout_of(record) in self.unfed_layouts)

    def _is_captured(self, record: object) -> bool:
        """Whether the body has it under another name too, from which a copy would part."""
        if not isinstance(function := self._function, types.FunctionType):
            return False
        known = [*gc.get_referents(*function.__closure__ or ())]
        known += map(function.__globals__.get, _global_names(function.__code__))
        return any(item is record for item in known)

    def take_as_object(self, record: object) -> None:
        self._objects[id(record)] = record
        if len(self._objects) > _MOST_KNOWN_OBJECTS:
            del self._objects[next(iter(self._objects))]


class Arguments:
    """A call's arguments. Its signature also has the modes that shape a trace."""

    # Most calls have none of these, and do not pay for making the lists.
    batches: Sequence[Any] = ()
    """The records, other than plain dicts, that are taken apart."""
    containers: Sequence[Any] = ()
    """Those records and the containers in them, outermost first."""
    metadata: Sequence[Any] = ()
    """Sequences without arrays, such as names. They select a trace only if it reads them."""
    watches: Sequence[tuple[int, Watch]] = ()
    suspects: Sequence[Any] = ()
    """If the body has failed, the records that it might have wanted as they are."""

    def __init__(
        self,
        positional: tuple[Any, ...],
        keywords: dict[str, Any],
        usage: Usage,
        is_step: bool = True,
    ) -> None:
        self._is_step = is_step
        self.positional, self.keywords, self.usage = positional, keywords, usage
        self.feeds: list[Feed] = []
        self.sources: list[Any] = []
        """The argument behind each feed, in the order in which they are nested."""
        self.objects: list[object] = []
        given = self._sort(positional), self._sort(keywords) if keywords else None
        self.signature: tuple[Any, ...]
        self.signature = given, mode.grad_enabled, mode.precision, dtypes.as_dtype(None)
        if self.metadata:
            self.signature += (self._read_metadata(),)

    def note_use_of_metadata(self) -> None:
        """After tracing, put what the body turned out to read into the signature."""
        if used := {position for position, watch in self.watches if watch.is_used()}:
            self.usage.read_metadata |= used
            guarded = len(self.objects)
            values = self._read_metadata()
            # Objects that come to light only now have no guards, so the trace serves one call.
            self.signature = (
                *self.signature[:-1],
                values if len(self.objects) == guarded else object(),
            )

    def _sort(self, item: Any) -> tuple[Any, ...] | Identity:
        kind = type(item)
        if kind is np.ndarray:  # the usual argument, made quick
            self.sources.append(item)
            self.feeds.append(item)
            return item.shape, item.dtype, True
        if kind is list:
            if is_ragged(item):
                ragged = Ragged.of(item)
                self.sources.append(item)
                self.feeds.append(ragged)
                return Ragged, ragged.shape, ragged.dtype
            if is_text(item):
                return self._sort_metadata(item)
        if kind is tuple or kind is list or is_named_tuple(item):
            return kind, *[self._sort(part) for part in item]
        if kind is dict or kind is OrderedDict:
            return kind, *[(key, self._sort(part)) for key, part in item.items()]
        if not is_fed(item):
            if isinstance(item, _BY_VALUE):
                return kind, item
            if is_record(item) and self.usage.takes_as_batch(item):
                self.batches, self.containers = [*self.batches, item], list(self.containers)
                return self._sort_part(item, item)
            self.objects.append(item)
            return Identity(item)
        self.sources.append(item)
        if isinstance(item, Tensor):
            feed = feed_of(item, self._is_step)
            self.feeds.append(feed)
            placement = feed.placement if isinstance(feed, ShardedBatch) else type(feed)
            return feed.shape, feed.dtype, item._strength, item._stop_gradient, placement
        array = as_array(item)
        self.feeds.append(array)
        return array.shape, array.dtype, is_array(item)

    def _sort_part(self, item: Any, batch: Any) -> Any:
        if not is_container(item):
            return self._sort(item) if is_fed_part(item) else self._value(item)
        self.containers.append(item)  # type: ignore[attr-defined]
        if is_metadata(item, batch):
            return self._sort_metadata(item)
        if is_sequence(item):
            return type(item), *[self._sort_part(part, batch) for part in item]
        self.objects.append(type(item))  # what its methods read must be guarded
        return type(item), *[(k, self._sort_part(x, batch)) for k, x in parts_of(item).items()]

    def _sort_metadata(self, item: Any) -> tuple[Any, ...]:
        self.metadata = [*self.metadata, item]
        return Watch, type(item)

    def _read_metadata(self) -> tuple[Any, ...]:
        read = self.usage.read_metadata
        return tuple([self._value(x) if i in read else None for i, x in enumerate(self.metadata)])

    def _value(self, item: Any) -> Any:
        """What stands in the signature for something that is not fed."""
        kind = type(item)
        if isinstance(item, _BY_VALUE):
            return kind, item
        if isinstance(item, float):
            return kind, item.hex()
        if is_sequence(item):
            return kind, *map(self._value, item)
        if kind is dict:
            return kind, *[(key, self._value(part)) for key, part in item.items()]
        self.objects.append(item)
        if kind is types.FunctionType and not (item.__closure__ or item.__defaults__):
            return item.__code__, id(item.__globals__)  # a defaultdict's lambda is new each time
        return Identity(item)


def without_shapes(part: Any) -> Any:
    """A signature, or a part of one, with the number of axes in the place of each array's shape."""
    if type(part) is not tuple:
        return part
    if not (len(part) > 2 and type(part[0]) is tuple and isinstance(part[1], np.dtype)):
        return tuple(map(without_shapes, part))
    shape, *others, last = part
    if isinstance(last, Sharded) and is_even(last):  # it follows from the number of rows
        last = Sharded, len(last.split)
    return len(shape), *others, last


def is_even(placement: Sharded) -> bool:
    return placement == split_evenly(sum(placement.counts), len(placement.split))


@functools.lru_cache(maxsize=256)
def _global_names(code: types.CodeType) -> list[str]:
    return [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]


def is_fed(item: object) -> bool:
    """Tensors with a life of their own, such as parameters, are captured and not fed."""
    if isinstance(item, Tensor):
        is_untouched = item._origin is None and item._grad is None and not item._hooks
        is_fresh = item._stop_gradient or is_untouched
        return is_fresh and not item.persistable
    return is_array(item) or isinstance(item, float | np.floating) or is_ragged(item)


def is_fed_part(item: object) -> bool:
    """In a record, an array of text or of objects stays as it is."""
    return is_fed(item) and not (isinstance(item, np.ndarray) and item.dtype.kind in "OSUTMm")


def is_container(item: object) -> bool:
    return (is_sequence(item) and not is_ragged(item)) or (is_record(item) and not is_array(item))


def is_text(sequence: Any) -> bool:
    return bool(sequence) and all(isinstance(part, str | bytes) for part in sequence)


def is_metadata(container: Any, batch: Any) -> bool:
    """In a batch: a list without arrays, or a tuple with a text for each row, as `zip` makes."""
    if type(container) is tuple and is_text(container):
        return any(has_rows(x) and len(x) == len(container) for x in contents(batch))
    is_list = type(container) is list
    return is_list and not holds(container, lambda x: isinstance(x, Tensor) or is_array(x), None)


def layout_of(record: object) -> tuple[Any, ...]:
    return type(record), *parts_of(record)
