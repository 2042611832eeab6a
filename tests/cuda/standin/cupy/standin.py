"""What tests can set and read. Real CuPy has no such module.

STANDIN_GPUS       how many cards the host has (default 4), or "no-driver", or "old-driver"
STANDIN_GPU_BYTES  the memory of each
STANDIN_NCCL       0 if there is no NCCL library
"""

import collections
import os

counts = collections.Counter()
"""Of "waits" by the host, "launches" of any work, "graph_launches", "uploads", "downloads" and
"allocations" that a pool could not serve. Work recorded in a graph is never counted."""


class Misuse(RuntimeError):
    """Real hardware would report nothing here, but might crash, hang or compute rubbish."""


def cards():
    return os.environ.get("STANDIN_GPUS", "4")


def card_bytes():
    return int(os.environ.get("STANDIN_GPU_BYTES", 16 * 2**30))


def has_nccl():
    return os.environ.get("STANDIN_NCCL") != "0"
