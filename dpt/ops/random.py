"""Counter-based random numbers.

Each draw takes the counter's next value. An element depends only on the seed, on that value and on
its index in the whole tensor, so it comes out the same in any shard, eager or compiled.
"""

import math
import operator
import threading
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.dims import Shape, product
from dpt.ir.kinds import epsilon, is_float
from dpt.ir.op import Draw, DType
from dpt.ir.roles import Role
from dpt.ops.axes import ShapeLike, as_shape, takes_list
from dpt.ops.casting import coerce, convert, widened
from dpt.ops.creation import positions, size_of, to_tensor
from dpt.ops.families import elementwise
from dpt.ops.functions import floor, log, sqrt
from dpt.ops.shapes import reshape_exactly
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor, named_state, overwrite
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor, TensorLike


def _mix(xp: Any, key: Any, index: Any) -> Any:
    """Output `index` of the SplitMix64 generator that starts at `key`."""
    bits = key.view("uint64") + (index.view("uint64") + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return (bits ^ (bits >> 31)).view("int64")


_WORDS = [Draw((), -(2**62), 2**62, int)] * 2
MIX = elementwise("mix", _mix, "mix(x, y)", domain=_WORDS)
RANDOM = elementwise(
    "random",
    lambda xp, key, index: (_mix(xp, key, index).view("uint64") >> 11) * 2.0**-53,
    "(int64_t)(mix(x, y) >> 11) * 0x1p-53",
    domain=_WORDS,
    dtype=dtypes.float64,
)
# A cosine in float64 that vectorises, since whole turns are easy to drop where radians are not.
COS_OF_TURNS = elementwise(
    "cos_of_turns",
    lambda xp, x: xp.cos(2 * math.pi * x),
    "cos_of_turns(x)",
    domain=[Draw((), 0, 0.15)],
    onnx=lambda graph, y, x: graph("Cos", graph("Mul", x, x.dtype.type(2 * math.pi))),
)


_seed = named_state("random_seed", np.int64(0), Role.RANDOM_STATE)
_counter = named_state("random_counter", np.int64(0), Role.RANDOM_STATE)
_shuffles: Counter[int] = Counter()


class _OwnDraws(threading.local):
    """While a loader reads a sample, its thread's draws start afresh from that sample's seed."""

    seed: int | None = None
    _started: tuple[int, Tensor, Tensor] | None = None
    _generator: "tuple[int, np.random.Generator] | None" = None

    def state(self) -> tuple[Tensor, Tensor]:
        """The seed and the counter to draw with."""
        if self.seed is None or mode.recorder:
            return _seed, _counter
        if self._started is None or self._started[0] is not self.seed:
            self._started = self.seed, _word(self.seed), _word(0)
        return self._started[1:]

    def generator(self, seed: int) -> "np.random.Generator":
        if self._generator is None or self._generator[0] is not seed:
            self._generator = seed, np.random.default_rng(seed % 2**64)
        return self._generator[1]


own_draws = _OwnDraws()


def _word(number: int) -> Tensor:
    return to_tensor(np.uint64(number % 2**64).astype(np.int64))


def seed(seed: int) -> None:
    """Restart all of dpt's randomness: initial weights, random ops and shuffling.

    Give every worker the same seed. Without a call, it is 0.

    Example:
        >>> dpt.seed(7)
        >>> first = dpt.rand([3]).tolist()
        >>> dpt.seed(7)
        >>> dpt.rand([3]).tolist() == first
        True
    """
    if not -(2**63) <= operator.index(seed) < 2**64:
        raise ValueError(f"A seed must fit in 64 bits; {seed} does not.")
    traced = mode.recorder if mode.recorder and mode.recorder.is_step else None
    with mode.using(recorder=traced):
        key, counter = own_draws.state()
        overwrite(key, _word(seed))
        overwrite(counter, to_tensor(0))
    if key is _seed:
        _shuffles.clear()


def shuffled_order(length: int) -> np.ndarray:
    """The next permutation of `length` items.

    It leaves the counter alone, so the batches stay the same when one rank alone draws samples or
    goes through a validation set.
    """
    _shuffles[length] += 1
    with mode.using(recorder=None):
        key = apply(MIX, apply(MIX, _seed, to_tensor(-length)), to_tensor(_shuffles[length]))
        return np.argsort(apply(MIX, key, positions(length)).numpy())


def shuffling_generator(length: int) -> "np.random.Generator":
    """For the next order of `length` items that is no permutation. It counts as a shuffle."""
    _shuffles[length] += 1
    return np.random.default_rng(
        (_seed._storage().read().item() % 2**64, length, _shuffles[length])
    )


def get_rng() -> "np.random.Generator":
    """A NumPy generator for the sample that is being read, as in `__getitem__`.

    Within a DataLoader its draws depend only on `dpt.seed`, the epoch and the sample's index, so
    workers, threads and resuming change nothing. Elsewhere each call gives a new generator, which
    `dpt.seed` decides. Call it for each sample, and do not keep the result.

    Example:
        >>> class Noise(dpt.io.Dataset):
        ...     def __getitem__(self, index):
        ...         return dpt.io.get_rng().normal(size=2)
        >>> Noise()[0].shape
        (2,)
    """
    if mode.recorder and mode.recorder.is_step:
        raise RuntimeError("get_rng is for reading samples. In a step, use dpt.rand and its kin.")
    if own_draws.seed is not None:
        return own_draws.generator(own_draws.seed)
    with mode.using(recorder=None):
        key = _seed.item() % 2**64, _counter.item()
        overwrite(_counter, _counter + 1)
    return np.random.default_rng(key)


@takes_list("shape")
def rand(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of `shape` with random floats, uniform from 0 up to but not including 1."""
    float_type = _float_type(dtype)
    (unit,) = _draw(as_shape(shape))
    return narrowed_noise(unit, float_type)


def narrowed_noise(unit: Tensor, dtype: DType) -> Tensor:
    """Rounded down, so that 1 never comes out."""
    steps = 2 / epsilon(dtype)
    return coerce(floor(unit * steps) / steps, dtype)


@takes_list("shape")
def uniform(
    shape: ShapeLike, dtype: DTypeLike | None = None, min: float = -1.0, max: float = 1.0
) -> Tensor:
    """A tensor of `shape` with random floats, uniform from `min` to `max`."""
    unit = rand(shape, dtype)
    return convert(widened(unit) * (max - min) + min, unit.dtype)


@takes_list("shape")
def randn(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of `shape` with random floats from the standard normal distribution."""
    float_type = _float_type(dtype)
    radius, angle = _draw(as_shape(shape), streams=2)
    return coerce(sqrt(-2 * log(1 - radius)) * apply(COS_OF_TURNS, angle), float_type)


@takes_list("shape")
def normal(mean: TensorLike = 0.0, std: TensorLike = 1.0, shape: ShapeLike | None = None) -> Tensor:
    """Random floats from a normal distribution. With no `shape`, it is that of `mean` and `std`."""
    return randn((as_tensor(mean) + std).dims if shape is None else shape) * std + mean


@takes_list("shape")
def randint(
    low: int = 0, high: int | None = None, shape: ShapeLike = (1,), dtype: DTypeLike | None = None
) -> Tensor:
    """A tensor of `shape` with random integers from `low` up to, but not including, `high`.

    Without `high`, they are from 0 up to `low`.
    """
    if isinstance(high, list | tuple):
        raise TypeError(f"randint takes its shape third. Write randint(0, {low}, {list(high)}).")
    low, high = map(operator.index, (0, low) if high is None else (low, high))
    if not 0 < high - low <= 2**53:
        raise ValueError(f"randint needs low < high <= low + 2**53, but got {low} and {high}.")
    kind = dtypes.as_dtype(dtype or dtypes.int64)
    if kind.kind not in "iu" or low < np.iinfo(kind).min or high - 1 > np.iinfo(kind).max:
        raise ValueError(
            f"randint needs an integer dtype that holds {low} to {high - 1}, not {kind}."
        )
    (unit,) = _draw(as_shape(shape))
    return coerce(coerce(unit * (high - low), dtypes.int64) + low, kind)


def rand_rows(shape: Shape, rows: Tensor) -> Tensor:
    """In float32, those rows of what `rand` would give if it had more of them."""
    (unit,) = _draw(shape, rows=rows)
    return narrowed_noise(unit, dtypes.float32)


def next_keys(streams: int = 1) -> list[Tensor]:
    """Independent keys for `RANDOM`, for one value of the counter."""
    start, counter = own_draws.state()
    key = apply(MIX, apply(MIX, start, to_tensor(0)), counter)
    overwrite(counter, counter + 1)
    return [apply(MIX, key, to_tensor(i)) for i in range(streams)]


def _draw(shape: Shape, streams: int = 1, rows: Tensor | None = None) -> list[Tensor]:
    """Independent float64 tensors, uniform on [0, 1)."""
    keys, index = next_keys(streams), to_tensor(0)
    for axis, dim in enumerate(shape):  # axis by axis, so that a shard computes only its own part
        after = shape[axis + 1 :]
        if axis or rows is None:
            along = positions(dim, len(after))
        else:
            along = reshape_exactly(rows, (dim, *[1] * len(after)))
        index = index + along * size_of(product(after))
    index = reshape_exactly(index, shape)
    return [apply(RANDOM, key, index) for key in keys]


def _float_type(dtype: DTypeLike | None) -> DType:
    if not is_float(dtypes.as_dtype(dtype)):
        raise TypeError(f"This distribution gives floats, not {dtype}; see randint.")
    return dtypes.as_dtype(dtype)
