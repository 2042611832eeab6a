"""Every collective begins with a meeting. These are its record's sizes, and how it can fail."""

CALL_BYTES = 128
NOTE_BYTES = 64
RECORD_BYTES = CALL_BYTES + NOTE_BYTES


class CollectiveError(RuntimeError):
    """The workers could not complete a collective: one left, or they made different calls."""


class DepartureError(CollectiveError):
    """A rank has left, so the group is of no further use."""


def departure(rank: int) -> DepartureError:
    return DepartureError(
        f"Rank {rank} left the job while others still wait for it. "
        "Every worker must run the same number of steps and collectives."
    )
