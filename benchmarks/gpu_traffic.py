"""Counts what a training step on a GPU moves and holds, under bfloat16 auto_cast. It needs no GPU.

    python benchmarks/gpu_traffic.py [resnet50] [mobilenet] [gpt2] [gpt2-plain] [--by-kind]

The step is compiled, bound and captured by the real CuPy, over the tests' stubbed driver.

Traffic is the bytes of each kernel's operands, with no regard to caches. It includes patches,
copies for cuBLAS and partial sums. A kernel may sweep a row several times, hoping to find it in the
cache, so a second figure counts every sweep. Memory is all that CuPy's pool has taken: state,
activations, scratch memory, temporaries and cuBLAS's workspace, but not CUDA's own context.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODELS = ["resnet50", "mobilenet", "gpt2", "gpt2-plain"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--by-kind", action="store_true", help="add a row for each kind of kernel")
    given = parser.parse_args()
    if unknown := set(given.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}")
    path = os.pathsep.join(map(str, [HERE.parent / "tests/cuda/stubbed", HERE.parent, HERE]))
    print("| Model | Kernels | Traffic, GB | With every sweep | Memory, GB |")
    print("| --- | ---: | ---: | ---: | ---: |", flush=True)
    for name in given.models or MODELS:  # each with a pool of its own
        job = [sys.executable, HERE / "systems/gpu_traffic_job.py", name]
        job += ["by-kind"] * given.by_kind
        subprocess.run(job, env={**os.environ, "PYTHONPATH": path}, check=True)


if __name__ == "__main__":
    main()
