"""The ways to run a function of tensors, each of which leaves the process as it found it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from collectives import gpus
from dpt import static, unique_name
from dpt.distributed import get_world_size
from dpt.ir.dims import same_shape
from dpt.ir.placement import Sharded
from dpt.ir.program import describe
from dpt.ops import random
from dpt.ops.creation import to_tensor
from dpt.places import Place, device_at, place_of
from dpt.runtime.data_parallel import data_parallel
from dpt.runtime.driver import run_step
from dpt.runtime.step import Step
from dpt.runtime.strategies import Options
from dpt.static.request import Request
from dpt.tensor.device import to_host
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor
from dpt.testing.cases import Arrays, choices

Body: TypeAlias = Callable[..., dict[str, Tensor]]
Places: TypeAlias = Sequence[Place | str] | Place | str | None

USUAL_MODES = ("eager", "static", "step", "sharded")


class Way(NamedTuple):
    mode: str
    place: Place

    def run(self, body: Body, arrays: Arrays) -> Arrays:
        """All runs start from the same random state, so they draw the same numbers."""
        with _isolated(), mode.using(device=device_at(self.place)):
            try:
                return _MODES[self.mode](body, arrays)
            except Exception as error:
                error.add_note(f"Raised {self.told(arrays)}.")
                raise

    def told(self, arrays: Arrays) -> str:
        types = ", ".join(dict.fromkeys(x.dtype.name for x in arrays.values())) or "no"
        return f"in {self.mode} mode on {self.place}, with {types} inputs"


def ways_of(modes: Sequence[str], places: Places) -> list[Way]:
    names = choices("modes", modes)
    if unknown := [name for name in names if name not in _MODES]:
        raise ValueError(f"There is no mode {unknown[0]!r}; choose from {list(_MODES)}.")
    chosen = _available_places() if places is None else choices("places", places)
    return [Way(name, place_of(place)) for place in chosen for name in names]


def _available_places() -> list[str]:
    try:
        gpus.count()
    except gpus.GpuError:
        return ["cpu"]
    return ["cpu", "gpu"]


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    words = [(x._storage(), x._storage().read()) for x in (random._seed, random._counter)]
    shuffles = random._shuffles.copy()
    try:
        with (
            mode.using(recorder=None, grad_enabled=True),
            static.program_guard(static.Program(), static.Program()),
            static.scope_guard(static.Scope()),
            unique_name.guard("checked_"),
        ):
            yield
    finally:
        for storage, word in words:
            storage.write(word)
        random._shuffles.clear()
        random._shuffles.update(shuffles)


def _eagerly(body: Body, arrays: Arrays) -> Arrays:
    return {name: x.numpy() for name, x in body(*map(to_tensor, arrays.values())).items()}


def _as_step(body: Body, arrays: Arrays) -> Arrays:
    return _eagerly(data_parallel(body), arrays)


def _statically(body: Body, arrays: Arrays, unknown: Sequence[str] = ()) -> Arrays:
    results = _recorded(body, arrays, unknown)
    fetched = static.Executor().run(None, arrays, list(results.values()))
    for (name, declared), array in zip(results.items(), fetched, strict=True):
        if not same_shape(declared.dims, array.shape):
            raise AssertionError(
                f"{name} is {describe(array)}, but its shape was inferred as {declared.shape}."
            )
    return dict(zip(results, fetched, strict=True))


def _in_shards(body: Body, arrays: Arrays) -> Arrays:
    """This process runs every shard: a larger one, an empty one and a smaller one."""
    results = _recorded(body, arrays)
    feed: dict[Any, np.ndarray] = arrays
    request = Request(static.default_main_program()._recorder, feed, list(results.values()))
    shards = max(3, get_world_size())
    options = replace(Options.of(), bitwise_shards=shards)
    step = Step.of(request.program(), request.recorder.state, request.feeds, options)
    for name in _batch_of(arrays):
        last = max(1, (len(arrays[name]) - 1) // 2)
        step.presplit[name] = Sharded(0, (len(arrays[name]) - last, *[0] * (shards - 2), last))
    fetched = run_step(step, request.feeds, count=1)
    return dict(zip(results, map(to_host, fetched), strict=True))


def _recorded(body: Body, arrays: Arrays, unknown: Sequence[str] = ()) -> dict[str, Tensor]:
    with mode.using(recorder=static.default_main_program()._recorder):
        feeds = [
            static.data(name, (-1, *x.shape[1:]) if name in unknown else x.shape, x.dtype)
            for name, x in arrays.items()
        ]
        results = body(*feeds)
    static.Executor().run(static.default_startup_program())
    return results


def _batch_of(arrays: Arrays) -> list[str]:
    """The inputs with as many rows as the first that has several."""
    rows = {name: len(x) for name, x in arrays.items() if np.ndim(x) and len(x) > 1}
    return [name for name, count in rows.items() if count == next(iter(rows.values()))]


_MODES: dict[str, Callable[[Body, Arrays], Arrays]] = {
    "eager": _eagerly,
    "static": _statically,
    "step": _as_step,
    "sharded": _in_shards,
    "any_batch": lambda body, arrays: _statically(body, arrays, _batch_of(arrays)),
}
