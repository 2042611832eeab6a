"""How a step's batch is cut into logical shards, and which of them one worker runs."""

from dataclasses import dataclass

from dpt.ir.placement import Sharded, deal


@dataclass(frozen=True)
class Division:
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

    def deal(self, rows: int, axis: int = 0) -> Sharded:
        return Sharded(axis, self.refine(deal(rows, self.pieces)).split)

    def refine(self, by_piece: Sharded) -> Sharded:
        """Cut each piece's rows into its shards."""
        counts = [n for rows in by_piece.counts for n in deal(rows, self.micro_batches).counts]
        return Sharded(by_piece.axis, tuple(counts))
