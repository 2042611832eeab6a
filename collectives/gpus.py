"""This host's GPUs, and which one each worker uses. CuPy is loaded only on first use."""

import os
import socket
from types import ModuleType

from collectives import environment
from collectives.handshake import CollectiveError

__all__ = ["GpuError", "count", "select"]

INSTALL = "`pip install 'dpt-toolkit[cuda13]'`, or 'dpt-toolkit[cuda12]' with a CUDA 12 driver"

_SCHEDULED = ("SLURM_STEP_ID", "JSM_NAMESPACE_RANK", "PALS_RANKID", "ALPS_APP_PE")
_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100

# NCCL refuses two ranks on one GPU, unless it takes them for hosts joined by a network.
_AS_SEPARATE_HOSTS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
}

_selected: int | None = None


class GpuError(RuntimeError):
    """A GPU was asked for, but cannot be used."""


def count() -> int:
    """How many GPUs this process sees. If none, the error says why."""
    runtime = load_cupy().cuda.runtime
    try:
        return runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise GpuError(_diagnosis(runtime, error.status, str(error))) from None


def select(index: int | None = None) -> int:
    """Make this worker's GPU current in this thread, and return its number.

    `index` chooses the GPU, for later calls too. By default it follows from the local rank.
    """
    global _selected
    visible = count()
    index = _selected if index is None else index
    if environment.may_share_gpu():
        index = index or 0
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
        for name, value in _AS_SEPARATE_HOSTS.items():
            os.environ.setdefault(name, value)
    elif index is None:
        index = _own_gpu(visible)
    if not 0 <= index < visible:
        raise GpuError(f"There is no GPU {index}: this process sees {visible}, numbered from 0.")
    load_cupy().cuda.Device(index).use()
    _selected = index
    return index


def _own_gpu(visible: int) -> int:
    member = environment.membership()
    if member is None or (visible == 1 and not member.shm_address and _was_assigned_a_gpu()):
        return 0
    local_rank = environment.known_local_rank(member)
    if local_rank is None:
        # Asking waits for all ranks, so it is kept for a job whose ranks cannot number its GPUs.
        local_rank = member.rank if member.rank == 0 or member.size <= visible else _ask_mpi()
    if local_rank >= visible:
        raise GpuError(
            f"This host runs at least {local_rank + 1} workers, but they see only {visible} "
            f"GPU(s). Start at most {visible} on each host, "
            f"or set {environment.SHARE_GPU}=1 to test them all on one GPU."
        )
    return local_rank


def _ask_mpi() -> int:
    try:
        return environment.ask_local_rank()
    except CollectiveError as error:
        error.add_note("No local rank was given. Without MPI, set LOCAL_RANK in each worker.")
        raise


def _was_assigned_a_gpu() -> bool:
    """Whether a scheduler started this process, and may have hidden its peers' GPUs from it.

    If they do have the same GPU after all, NCCL says so when they connect.
    """
    is_scheduled = any(name in os.environ for name in _SCHEDULED)
    return is_scheduled and "CUDA_VISIBLE_DEVICES" in os.environ


def load_cupy() -> ModuleType:
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else "is installed but does not load"
        raise GpuError(f"GPUs need CuPy, which {state}. Run {INSTALL}.") from error
    return cupy


def _diagnosis(runtime: ModuleType, status: int, message: str) -> str:
    if status == _NO_DEVICE:
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        if chosen is not None:
            return (
                f"No GPU is visible with CUDA_VISIBLE_DEVICES={chosen!r}. "
                "Unset it, or name GPUs that `nvidia-smi -L` lists."
            )
        return "No GPU is visible. Check `nvidia-smi -L`; start a container with `--gpus all`."
    if status != _INSUFFICIENT_DRIVER:
        return f"CUDA does not start ({message}). Check the driver with `nvidia-smi`."
    if not (version := runtime.driverGetVersion()):
        return (
            "No NVIDIA driver was found. Install one, so that `nvidia-smi` works; "
            "start a container with `--gpus all`."
        )
    return (
        f"The NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, which is too "
        "old for the installed CuPy. Update it, or for a CUDA 12 driver replace CuPy with "
        "`pip install 'dpt-toolkit[cuda12]'`."
    )
