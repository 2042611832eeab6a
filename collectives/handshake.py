"""The handshake that begins every collective: the record that each rank brings, and its errors.

A record is a header, which must be the same on every rank, and a note, which need not be.
"""

HEADER_BYTES = 128
NOTE_BYTES = 64
RECORD_BYTES = HEADER_BYTES + NOTE_BYTES


class CollectiveError(RuntimeError):
    """The workers could not complete a collective: one left or stalled, or their calls differ."""


class DepartureError(CollectiveError):
    """The error for a rank that has left. The group is of no further use."""


class StallError(CollectiveError):
    """The error for a wait that ran past the time limit. The group is of no further use."""


class SharedMemoryError(CollectiveError, MemoryError):
    """The error for shared memory that a host cannot give. All ranks raise it, and may go on."""


def departure(rank: int, steps: int) -> DepartureError:
    when = f" after step {steps}" if steps else ""
    return DepartureError(
        f"Rank {rank} left the job{when} while others still wait for it. "
        "Every worker must run the same number of steps and collectives."
    )
