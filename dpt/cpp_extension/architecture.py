"""The GPU architecture for which nvcc builds."""

import os
import re
import subprocess
from collections.abc import Sequence

from collectives import gpus

_CHOICE = re.compile(
    r"(^|\s)(-arch|-code|-gencode|--gpu-architecture|--gpu-code|--generate-code)\b"
)
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def architecture_flags(nvcc: Sequence[str], flags: Sequence[str]) -> list[str]:
    """`-arch` for the oldest visible GPU, unless there is none or the user has chosen.

    Without it nvcc builds for the oldest that it knows, which lacks bfloat16 and much else. Newer
    cards run the PTX that comes along. `-arch=native` would hide the card from the cache's key.
    """
    given = [*nvcc[1:], *flags, *(os.environ.get(name, "") for name in _FLAG_VARIABLES)]
    if any(map(_CHOICE.search, given)) or not (cards := _capabilities()):
        return []
    listing = subprocess.run([*nvcc, "--list-gpu-code"], capture_output=True, check=False)
    known = map(int, re.findall(rb"\bsm_(\d+)\b", listing.stdout))
    newest = max((x for x in known if x <= min(cards)), default=None)
    return [f"-arch=sm_{newest}"] if newest else []


def _capabilities() -> list[int]:
    try:
        count = gpus.count()
    except gpus.GpuError:  # as on a cluster's login node
        return []
    return [int(gpus.load_cupy().cuda.Device(x).compute_capability) for x in range(count)]
