"""Containers give a job few cores and little /dev/shm."""

import os
import subprocess

import pytest

from tests import jobs


def test_a_worker_sleeps_while_it_waits(script, backend):
    program = script("""
import resource, collectives, numpy
comm = collectives.init()
for _ in range(100):
    comm.all_reduce(numpy.ones(4))
time.sleep(0.3 * (rank == 3))
before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
comm.barrier()
if rank == 0:
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before, "naps")
""")
    one_core = {min(os.sched_getaffinity(0))}
    job = jobs.run([program], 4, backend, preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    assert int(job.stdout.split()[0]) >= 2  # a wait that spins gives up its core only by force


TRAINING = """
import numpy as np, dpt
weight = dpt.to_tensor(np.zeros((5000, 10_000), np.float32), stop_gradient=False)
optimizer = dpt.optimizer.SGD(1.0, parameters=[weight])

@dpt.data_parallel
def step(x):
    dpt.matmul(x, weight).sum().backward()
    optimizer.step()
    optimizer.clear_grad()

step(np.ones((2, 5000), np.float32))
assert (weight.numpy() == -2).all()
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", jobs.WAYS)
def test_200_mb_of_gradients_with_64_mb_of_dev_shm(way, script):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    trial = subprocess.run(["env", *confined, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        pytest.skip(f"no mount namespace can be made here: {trial.stderr.strip()}")
    arguments, variables = jobs.command([script(TRAINING)], 2, way)
    variables |= {"PYTHONPATH": str(jobs.ROOT)}
    subprocess.run([*confined, *arguments], env=os.environ | variables, timeout=120, check=True)
