"""The random generators that a sample may draw from, other than the one that it is given."""

import contextlib
import ctypes
import functools
import pickle
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_MT19937_BYTES = 4 * 625  # NumPy's mt19937_state: 624 words and a position
_MOST_SEARCHED, _MOST_ITEMS = 500, 32
_lock = threading.RLock()


class GlobalState(NamedTuple):
    """That of the generators behind the functions of `random` and `np.random`."""

    python: tuple[Any, ...]
    bit_generator: Any
    numpy: bytes
    spare_normal: float | None
    """NumPy draws normal numbers in pairs, and keeps the second for later."""

    @classmethod
    def now(cls) -> "GlobalState":
        """This runs at each batch, and `np.random.get_state` would take ten times as long."""
        with _lock:
            bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
            if type(bits) is not np.random.MT19937:
                state = pickle.dumps(np.random.get_state(legacy=False))
                return cls(random.getstate(), bits, state, None)
            memory = _memory_of(bits)
            words, normal = memory.raw, np.random.standard_normal()
            taken = cls(random.getstate(), bits, words, normal if memory.raw == words else None)
            taken._restore_numpy()
            return taken

    def restore(self) -> None:
        with _lock:
            random.setstate(self.python)
            self._restore_numpy()

    def _restore_numpy(self) -> None:
        # This also drops the spare normal.
        np.random.set_bit_generator(self.bit_generator)  # type: ignore[attr-defined]
        if type(self.bit_generator) is not np.random.MT19937:
            np.random.set_state(pickle.loads(self.numpy))
        elif self.spare_normal is None:
            _memory_of(self.bit_generator).raw = self.numpy
        else:
            *words, position = memoryview(self.numpy).cast("I")
            np.random.set_state(("MT19937", words, position, 1, self.spare_normal))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4)
def _memory_of(bits: Any) -> Any:
    return (ctypes.c_char * _MT19937_BYTES).from_address(bits.ctypes.state_address)


@contextlib.contextmanager
def borrowed_globals() -> Iterator[None]:
    """The block may seed the global generators and draw from them, and leaves them as they were."""
    with _lock:
        before = GlobalState.now()
        try:
            yield
        finally:
            before.restore()


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)  # a longer seed takes eight times as long


def held_generators(roots: dict[str, Any]) -> dict[str, Callable[[], bytes]]:
    """Generators within reach of the user's objects: a function for the state of each, by name."""
    found: dict[str, Callable[[], bytes]] = {}
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        found["PyTorch's global generator"] = lambda: torch.get_rng_state().numpy().tobytes()  # type: ignore[union-attr]
    seen = {id(x): x for x in (random.random.__self__, np.random.rand.__self__)}  # type: ignore[attr-defined]
    pending = deque(roots.items())
    while pending and len(seen) < _MOST_SEARCHED:
        name, item = pending.popleft()
        if id(item) in seen or isinstance(item, str | int | float | np.ndarray | types.ModuleType):
            continue
        seen[id(item)] = item
        if isinstance(item, random.Random | np.random.Generator | np.random.RandomState):
            if not isinstance(item, random.SystemRandom):
                found[name] = functools.partial(pickle.dumps, item)
        else:
            pending += _reached_from(item, name)
    return found


def _reached_from(item: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(item, types.FunctionType):
        code = item.__code__
        yield from ((x, item.__globals__[x]) for x in code.co_names if x in item.__globals__)
        yield from ((f"a default of {item.__name__}", x) for x in item.__defaults__ or ())
        for variable, cell in zip(code.co_freevars, item.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                yield variable, cell.cell_contents
    elif isinstance(item, types.MethodType | types.BuiltinMethodType):
        yield from ((name, item.__self__), (name, getattr(item, "__func__", None)))
    elif isinstance(item, functools.partial):
        yield name, (item.func, *item.args, *item.keywords.values())
    elif isinstance(item, list | tuple | dict):
        if len(item) <= _MOST_ITEMS:  # a longer one holds the data
            parts = item.items() if isinstance(item, dict) else enumerate(item)
            yield from ((f"{name}[{key!r}]", part) for key, part in parts)
    elif not isinstance(item, type):
        is_ours = type(item).__module__.startswith("dpt.")
        owners = [item] if is_ours else [item, *type(item).__mro__[:-1]]
        for owner in owners:
            if not (isinstance(owner, type) and owner.__module__.startswith("dpt.")):
                attributes = list(getattr(owner, "__dict__", {}).items())
                yield from ((f"{name}.{key}", part) for key, part in attributes)
