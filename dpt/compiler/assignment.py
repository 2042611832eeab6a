"""How a step's batch is cut into logical shards, and which of them one worker runs."""

from dataclasses import dataclass

from dpt.ir.placement import Sharded, split_evenly


@dataclass(frozen=True)
class ShardAssignment:
    """Pieces are what an all-reduce adds up: one a worker, or a fixed number in bitwise mode.

    Each piece is computed as `micro_batches` shards, one after another.
    """

    pieces: int
    own_pieces: range
    micro_batches: int = 1

    @property
    def shards(self) -> int:
        return self.pieces * self.micro_batches

    @property
    def own_shards(self) -> range:
        start, stop = self.own_pieces.start, self.own_pieces.stop
        return range(start * self.micro_batches, stop * self.micro_batches)

    def split(self, rows: int, axis: int = 0) -> Sharded:
        return Sharded(axis, self.refine(split_evenly(rows, self.pieces)).split)

    def refine(self, by_piece: Sharded) -> Sharded:
        """Cut each piece's rows into its shards."""
        counts = [
            n for rows in by_piece.counts for n in split_evenly(rows, self.micro_batches).counts
        ]
        return Sharded(by_piece.axis, tuple(counts))
