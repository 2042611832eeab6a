"""How the tokens of ragged feeds are divided: each shard has the tokens of its own samples."""

from dpt.ir.dims import Dim, SizeDict, Symbol
from dpt.ir.placement import Sharded

Split = tuple[Dim, ...]


def shard_tokens(tokens: Symbol, shard: int) -> Symbol:
    return Symbol(f"{tokens.name}#{shard}")


class Splits:
    """Derives the split of one axis from that of another."""

    def __init__(self) -> None:
        self._totals: SizeDict[Split, Symbol] = SizeDict()
        self._by_sample: dict[Symbol, tuple[Split, Split]] = {}
        """For each count of tokens, the splits of its samples and of itself."""

    def add_tokens(self, tokens: Symbol, samples: Sharded) -> Sharded:
        split = tuple(shard_tokens(tokens, shard) for shard in range(len(samples.split)))
        self._totals[split] = tokens
        self._by_sample[tokens] = samples.split, split
        return Sharded(0, split)

    def _total(self, split: Split) -> Dim:
        return self._totals.get(split) or sum(split)

    def derive(self, anchor: Split, size: Dim, by_sample: bool) -> Split | None:
        """The split of an axis of `size` that corresponds to `anchor`, if there is one."""
        total = self._total(anchor)
        if total == 0:
            return None
        if size == total:
            return anchor
        if by_sample:
            return self._derive_by_sample(anchor, total, size)
        if isinstance(size, Symbol) or isinstance(total, Symbol):
            return None
        split = tuple(size * count // total for count in anchor)
        return split if sum(split) == size else None

    def _derive_by_sample(self, anchor: Split, total: Dim, size: Dim) -> Split | None:
        """What a mask selects has the mask's entries for samples, and so also its rows."""
        if isinstance(size, Symbol) and size in self._by_sample:
            samples, tokens = self._by_sample[size]
            if self.derive(samples, total, by_sample=False) == anchor:
                return tokens
        if isinstance(total, Symbol) and total in self._by_sample:
            return self.derive(self._by_sample[total][0], size, by_sample=False)
        return None
