"""Where the elements of a whole-batch value are, once a program is cut into logical shards."""

from dataclasses import dataclass
from typing import TypeAlias

from dpt.ir.dims import Dim


@dataclass(frozen=True)
class Replicated:
    """Every shard has all of it."""

    def __repr__(self) -> str:
        return "Replicated"


@dataclass(frozen=True)
class Partial:
    """It is the sum of what the shards have."""

    def __repr__(self) -> str:
        return "Partial"


@dataclass(frozen=True)
class Sharded:
    """Shard i has `split[i]` consecutive entries along `axis`."""

    axis: int
    split: tuple[Dim, ...]

    def __hash__(self) -> int:
        return self.axis  # see SizeDict

    @property
    def counts(self) -> tuple[int, ...]:
        """The split of an axis whose size is bound."""
        return self.split  # type: ignore[return-value]

    def span(self, shard: int) -> slice:
        start = sum(self.split[:shard])
        return slice(start, start + self.split[shard])

    def __repr__(self) -> str:
        return f"Sharded({self.axis}, {'+'.join(map(str, self.split))})"


Placement: TypeAlias = Replicated | Partial | Sharded
REPLICATED = Replicated()
PARTIAL = Partial()


def split_evenly(rows: int, shards: int) -> Sharded:
    """Rows in order, as evenly as they go, with the first shards taking the extra ones."""
    return Sharded(0, tuple((rows + later) // shards for later in reversed(range(shards))))
