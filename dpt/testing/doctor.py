"""The probes of dpt-launch --doctor. Each prints one finding, or exits with the reason."""

import shutil
import subprocess
import sys

import numpy as np
import threadpoolctl

import collectives
from collectives import gpus
from collectives.mpi.startup import library_name
from collectives.world import connect
from dpt import settings
from dpt.backends.build import BuildError, build
from dpt_launch.mpiexec import LaunchError, find_mpiexec


def _compiler() -> str:
    build("int nothing(void) { return 0; }", [])
    command = settings.c_compiler()
    version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False)
    return " ".join([*version.stdout.splitlines()[:1], f"({shutil.which(command[0])})"])


def _blas() -> str:
    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    found = [f"{x['internal_api']} {x['version']}, threads: {x['num_threads']}" for x in libraries]
    return "; ".join(found) or sys.exit("NumPy has loaded no BLAS whose threads can be set.")


def _mpi() -> str:
    return f"{library_name()} ({find_mpiexec()})"


def _all_reduce() -> str:
    comm = connect()
    total = np.full(100_000, comm.rank + 1, np.float32)
    if comm.backend == "nccl" and comm.size > 1:
        import cupy

        total = cupy.asarray(total)
    comm.all_reduce(total)
    if not (total == sum(range(comm.size + 1))).all():
        sys.exit(f"Rank {comm.rank} received a wrong sum.")
    return "" if comm.rank else f"ok, workers: {comm.size}"


def main() -> None:
    probes = {
        "compiler": _compiler,
        "blas": _blas,
        "mpi": _mpi,
        "gpus": lambda: str(gpus.count()),
        "all_reduce": _all_reduce,
    }
    try:
        if finding := probes[sys.argv[1]]():
            print(finding)
    except (BuildError, LaunchError, collectives.CollectiveError, gpus.GpuError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
