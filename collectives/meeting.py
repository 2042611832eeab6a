"""Every collective begins with a meeting. These are its record's sizes, and how it can fail."""

CALL_BYTES = 128
NOTE_BYTES = 64
RECORD_BYTES = CALL_BYTES + NOTE_BYTES

STEP = b"a step"
"""How the call begins in one meeting of each training step, so that steps can be counted."""


class CollectiveError(RuntimeError):
    """The workers could not complete a collective: one left or stalled, or their calls differ."""


class DepartureError(CollectiveError):
    """A rank has left, so the group is of no further use."""


class StallError(CollectiveError):
    """A wait ran past the time limit, so the group is of no further use."""


def departure(rank: int, steps: int) -> DepartureError:
    when = f" after step {steps}" if steps else ""
    return DepartureError(
        f"Rank {rank} left the job{when} while others still wait for it. "
        "Every worker must run the same number of steps and collectives."
    )
