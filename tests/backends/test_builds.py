"""When the compiler runs, and what happens without one."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import jobs

TRAIN = """
import sys
import numpy as np
import dpt

model = dpt.nn.Sequential(dpt.nn.Linear(6, 16), dpt.nn.Tanh(), dpt.nn.Linear(16, 3))
optimizer = dpt.optimizer.Momentum(0.1, parameters=model.parameters())

@dpt.data_parallel
def step(x, y):
    loss = dpt.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss

rng = np.random.default_rng(0)
for rows in map(int, sys.argv[1:]):
    loss = step(rng.normal(size=(rows, 6)), rng.integers(0, 3, rows))
if dpt.distributed.get_rank() == 0:
    print(float(loss))
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path / "train.py"


@pytest.mark.slow
def test_racing_workers_build_once_and_no_batch_size_builds_again(script, tmp_path):
    log, compiler = tmp_path / "log", tmp_path / "logging-cc"
    compiler.write_text(f'#!/bin/sh\necho run >> "{log}"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    env = {"CC": str(compiler), "DPT_CACHE_DIR": str(tmp_path / "cache")}
    jobs.run([script, 8], 3, env=env)
    builds = len(log.read_text().split())
    assert builds == len(list(tmp_path.glob("cache/kernels/*.so"))) > 0
    jobs.run([script, 5, 1, 2, 3, 6, 16, 1000], 3, env=env)
    assert len(log.read_text().split()) == builds


@pytest.mark.parametrize("way", ["shm", "cpu_num"])
def test_without_a_compiler_there_is_one_warning_and_the_same_result(script, way):
    expected = float(jobs.run([script, 8, 5, 1, 8]).stdout)
    job = jobs.run([script, 8, 5, 1, 8], 2, way, env={"CC": "no-such-compiler"})
    assert float(job.stdout) == pytest.approx(expected, rel=1e-5)
    assert job.stderr.count("no-such-compiler") == 1


@pytest.mark.slow
def test_an_unusable_cache_folder_costs_only_time(script):
    job = jobs.run([script, 8], env={"DPT_CACHE_DIR": str(script)})
    assert job.stdout == jobs.run([script, 8]).stdout
    assert not job.stderr


@pytest.mark.slow
def test_damaged_libraries_are_built_again(script, tmp_path):
    env = {"DPT_CACHE_DIR": str(tmp_path / "cache")}
    expected = jobs.run([script, 8], 1, "cpu_num", env).stdout
    libraries = {file: file.read_bytes() for file in tmp_path.glob("cache/kernels/*.so")}
    assert len(libraries) >= 3
    for number, (file, content) in enumerate(libraries.items()):
        damaged = [content[:5000], b"", content[:5000].ljust(len(content), b"\0")]
        file.write_bytes(damaged[number % 3])
    job = jobs.run([script, 8], 1, "cpu_num", env)
    assert (job.stdout, job.stderr) == (expected, "")
    assert {file: file.read_bytes() for file in libraries} == libraries


FILLING = """
import contextlib, os, pathlib
import dpt

assert dpt.data_parallel(lambda x: x * 2)(dpt.ones([3])).tolist() == [2, 2, 2]
filler = pathlib.Path(os.environ["TMPDIR"], "filler")
with contextlib.suppress(OSError):
    filler.write_bytes(bytes(2**20))
os.truncate(filler, filler.stat().st_size - 4096)  # so that it is the compiler that runs out
assert dpt.data_parallel(lambda x: x - 3)(dpt.ones([3])).tolist() == [-2, -2, -2]
"""


def test_a_disk_that_fills_midway_costs_only_time(tmp_path):
    """It holds both the cache and the temporary folder."""
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$0" && "$@"']
    if not shutil.which("unshare") or subprocess.run([*mounted, tmp_path, "true"]).returncode:
        pytest.skip("this user may not mount a tmpfs in a namespace")
    env = {**os.environ, "DPT_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    command = [*mounted, tmp_path, sys.executable, "-c", FILLING]
    job = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (job.returncode, job.stderr) == (0, "")


ON_A_SMALL_STACK = """
import concurrent.futures, threading
import numpy as np
import dpt

def work():
    x = y = dpt.ones([512, 512])
    for i in range(24):
        y = y + i
    zeros = dpt.to_tensor(np.eye(512, dtype="float32"))
    products = x @ x, x.T @ x, zeros @ x, dpt.jit.compile(dpt.matmul)(x, x.T)
    print(y[0, 0].item(), *[z[0, 0].item() for z in products])

threading.stack_size(192 * 1024)
concurrent.futures.ThreadPoolExecutor().submit(work).result()
"""


def test_kernels_fit_a_small_stack(script):
    script.write_text(ON_A_SMALL_STACK)
    assert jobs.run([script]).stdout.split() == ["277.0", "512.0", "512.0", "1.0", "512.0"]
