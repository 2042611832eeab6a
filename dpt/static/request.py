"""Checks the feeds and fetches of one run, and cuts the program down to what they need."""

import difflib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpt.compiler.specialize import prune, specialize
from dpt.ir import program as ir
from dpt.ir.dims import Symbol, may_equal
from dpt.ir.kinds import kind_of
from dpt.ir.structural import FEED, FETCH
from dpt.runtime.feeds import Feed, ShardedBatch, feed_of
from dpt.runtime.records import fields_of, is_record
from dpt.static.rechecks import with_rechecks
from dpt.static.recorder import StaticRecorder
from dpt.tensor.foreign import as_array
from dpt.tensor.ragged import Ragged, token_count
from dpt.tensor.scope import Scoped
from dpt.tensor.tensor import Tensor

_FEEDABLE = {"f": "fiub", "b": "b"}
"""The kinds of array that an input of each kind takes."""


class Request:
    def __init__(
        self, recorder: StaticRecorder, feed: Any, fetch_list: Sequence[Any], is_step: bool = False
    ) -> None:
        if not is_record(feed):
            raise TypeError(
                f"feed must be a dict from inputs to arrays, not {type(feed).__name__}. "
                "dpt.io.DataFeeder makes one from a list of samples."
            )
        self.recorder, self._is_step = recorder, is_step
        self.feeds: dict[str, Feed] = {}
        self._take(feed)
        self.fetches = tuple(variable_of(recorder, variable) for variable in fetch_list)
        if recorder.check_run:
            sizes = self._sizes() | self.token_counts()
            try:
                recorder.check_run(tuple(sizes.items()))
            except ValueError as error:
                raise (self._misfit(error) if type(error) is ValueError else error) from None

    def token_counts(self) -> dict[Symbol, int]:
        feeds = self.feeds.items()
        return {token_count(name): len(x.tokens) for name, x in feeds if isinstance(x, Ragged)}

    def program(self) -> ir.Program:
        """With concrete shapes, and with only the operations that this run needs."""
        program = ir.Program(self.recorder.program)
        sources = {x: operation.source for x, operation in program.producers().items()}
        for value in self.fetches:
            program.add(FETCH, [value], None, sources[value])
        program = prune(program)
        sizes = self._sizes()
        for operation in program.of(FEED):
            if (name := operation.attrs["name"]) not in self.feeds:
                raise ValueError(
                    f"The input {name!r} ({ir.describe(operation.output)}) was not fed. "
                    f"Add it: feed={{{name!r}: array, ...}}."
                )
        try:
            program = specialize(program, sizes)
        except ValueError as error:
            raise self._misfit(error) from None
        check = self.recorder.check_run
        return with_rechecks(program, sizes | self.token_counts(), check) if check else program

    def _misfit(self, error: ValueError) -> ValueError:
        shapes = ", ".join(f"{name!r} is {list(x.shape)}" for name, x in self.feeds.items())
        return ValueError(
            f"The feeds do not fit the program: {shapes}. Check that they have matching "
            f"numbers of rows. The op that failed is {error}"
        )

    def _take(self, record: Any) -> None:
        """Each field by its name, at any depth. Text and None may come along, to no input."""
        for key, item in fields_of(record).items():
            name = key.name if isinstance(key, Tensor) else key
            if name not in self.recorder.feeds:
                if is_record(item):
                    self._take(item)
                    continue
                texts = item if isinstance(item, list | tuple) and item else [item]
                if all(isinstance(text, str | bytes | None) for text in texts):
                    continue
            if name in self.feeds:
                raise ValueError(f"The feed has the input {name!r} twice. Remove one.")
            self.feeds[name] = self._feed(name, item)

    def _feed(self, name: str, item: Any) -> Feed:
        """Makes the checks that depend on elements, which a cached step does not vouch for."""
        declared = self.recorder.feeds.get(name)
        if declared is None:
            raise ValueError(
                f"The program has no input named {name!r}. Remove it from the feed, or use one "
                f"of its inputs: {list(self.recorder.feeds)}."
            )
        is_tensor = isinstance(item, Tensor) and not isinstance(item._data, ir.Value)
        try:
            if is_tensor:
                feed = feed_of(item, self._is_step)
            else:
                feed = Ragged.of(item) if name in self.recorder.ragged else as_array(item)
        except (TypeError, ValueError, RuntimeError) as error:
            if is_tensor:
                raise
            wanted = "a list of arrays" if name in self.recorder.ragged else "a rectangular array"
            raise ValueError(f"Feed the input {name!r} {wanted}. {error}") from None
        if name in self.recorder.ragged:
            feed = _shaped(name, feed, declared)
        elif isinstance(feed, Ragged):
            raise ValueError(f"The input {name!r} was fed a ragged batch; declare it lod_level=1.")
        are_integers = feed.dtype.kind in "iu" and declared.dtype.kind in "iu"
        if are_integers and not np.can_cast(feed.dtype, declared.dtype):
            # All rows, so that the workers refuse a batch together.
            numbers = feed.read() if isinstance(feed, ShardedBatch) else feed
            numbers = numbers.tokens if isinstance(numbers, Ragged) else numbers
            if (lost := numbers[numbers.astype(declared.dtype) != numbers]).size:
                raise ValueError(
                    f"The input {name!r} was declared {declared.dtype}, which cannot hold "
                    f"{lost[0]}. Correct the data, or declare it {feed.dtype}."
                )
        return feed

    def _sizes(self) -> dict[Symbol, int]:
        sizes = {}
        for name, array in self.feeds.items():
            declared = self.recorder.feeds[name]
            shape = [dim if isinstance(dim, int) else -1 for dim in declared.shape]
            if len(array.shape) != len(shape) or not all(
                map(may_equal, declared.shape, array.shape)
            ):
                raise ValueError(
                    f"The input {name!r} was declared with shape {shape}, but was fed "
                    f"{list(array.shape)}. Reshape the array, or declare a size that varies as -1."
                )
            if kind_of(array.dtype) not in _FEEDABLE.get(kind_of(declared.dtype), "iub"):
                raise TypeError(
                    f"The input {name!r} was declared {declared.dtype}, but was fed {array.dtype}. "
                    f"If no information is lost, convert it with astype({declared.dtype.name!r})."
                )
            # A ragged feed binds its number of samples. Its tokens are counted at each run.
            samples = self.recorder.ragged.get(name)
            dims = (samples, *declared.shape[1:]) if samples else declared.shape
            for dim, size in zip(dims, array.shape, strict=True):
                if isinstance(dim, Symbol):
                    sizes[dim] = size
        return sizes


def variable_of(recorder: StaticRecorder, variable: str | Tensor) -> ir.Value:
    if isinstance(variable, Tensor):
        # A scope knows state by name, so another program's handle stands for this one's.
        is_shared = isinstance(variable._data, Scoped) and variable.name in recorder.state
        return recorder.value_of(recorder.state[variable.name] if is_shared else variable)
    if not isinstance(variable, str):
        raise TypeError(f"fetch_list takes variables and names, not {type(variable).__name__}.")
    if variable in recorder.latest:
        recorder.catch_up_all()
        return recorder.latest[variable]
    if variable.endswith("@GRAD"):
        remedy = " Set stop_gradient = False before using the variable, then append_backward."
    else:
        similar = difflib.get_close_matches(variable, recorder.latest, 1)
        remedy = f" Did you mean {similar[0]!r}?" if similar else " print(program) lists them."
    raise ValueError(f"The program has no variable named {variable!r} to fetch.{remedy}")


def _shaped(name: str, feed: Feed, declared: ir.Value) -> Ragged:
    """A bare id fits a token of shape [1], and no tokens fit any shape and type."""
    if not isinstance(feed, Ragged):
        raise ValueError(f"The input {name!r} is ragged: feed it a list of arrays, one a sample.")
    if not feed.tokens.size:
        return Ragged(np.empty((0, *declared.sizes[1:]), declared.dtype), feed.lengths)
    is_bare = feed.tokens.ndim == 1 and declared.shape[1:] == (1,)
    return Ragged(feed.tokens[:, np.newaxis], feed.lengths) if is_bare else feed
