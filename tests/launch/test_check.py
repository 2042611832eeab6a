import subprocess
import sys

import pytest

from collectives import cores
from tests import jobs

TRAINING = """
import numpy as np
import dpt
workers = dpt.distributed.get_world_size()
model = dpt.nn.Linear(4, 4)
model.weight.set_value(np.random.rand(4, 4).astype("float32"))  # unseeded
optimizer = dpt.optimizer.Adam({rate}, parameters=model.parameters())
{prelude}

@dpt.data_parallel(trace={trace})
def step(x):
    loss = model(x).cumsum(0).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss

for i in range({count}):
    step(np.random.default_rng(i).random((7, 4), "float32"))
    step.explain()
open("finished", "w").close()
"""

WRONG_RULE = """
from dpt.ir.op import REGISTRY
from dpt.ops.families import broadcast_cuts
object.__setattr__(REGISTRY["cumsum"], "cuts", broadcast_cuts)
"""


def training(rate="0.01", prelude="", trace=True, count=100):
    return TRAINING.format(rate=rate, prelude=prelude, trace=trace, count=count)


def check(program, workers, backend="shm", **options):
    arguments = ["--check", "--check-steps", 3, program]
    return jobs.run(arguments, workers, backend, check=False, **options)


@pytest.mark.slow
def test_the_example_passes():
    job = jobs.run(["--check", jobs.ROOT / "examples/mnist.py", "--epochs", 1], 2)
    assert "in 10 steps agree" in job.stdout


@pytest.mark.parametrize(("way", "size", "trace"), [("mpi", 2, True), ("shm", 3, False)])
def test_a_correct_script_is_stopped_quietly_and_leaves_nothing(script, tmp_path, way, size, trace):
    (scratch := tmp_path / "scratch").mkdir()
    job = check(script(training(trace=trace)), size, way, env={"TMPDIR": str(scratch)})
    assert job.returncode == 0, job.stdout + job.stderr
    assert f"in 3 steps agree between one eager worker and {size} workers" in job.stdout
    assert "all_gather" not in job.stdout + job.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["program.py", "scratch"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "verdict", "output"),
    [
        (training(rate="0.01 * workers"), "learning_rate: 0.01 eagerly and 0.02", "all_gather"),
        (training(prelude=WRONG_RULE), "step 1 (step) is the first to differ, in fetch", ""),
        (training(count="workers"), "different steps", ""),
        (training(prelude="assert rank < 1, 'oh'"), "-n 2 ended with status 1", "Error: oh"),
        ("raise KeyError('oh')", "the eager run on one worker ended with status 1", "KeyError"),
        ("os._exit(0)", "left without finishing", ""),
        ("sys.exit()", "nothing was compared", ""),
    ],
    ids=["rate", "rule", "steps", "parallel crash", "eager crash", "hard exit", "empty"],
)
def test_faults_fail(script, source, verdict, output):
    job = check(script(source), 2)
    assert job.returncode == 1
    assert verdict in job.stdout.partition("FAILED")[2], job.stdout + job.stderr
    assert output in job.stderr


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        (["--check-steps", 2], {}, "needs --check"),
        (["--check", "--check-steps", 0], {}, "at least 1"),
        (["--bitwise-shards", 0], {}, "--bitwise-shards must be"),
        (["--bitwise-shards", 2], {}, "at most 2 workers, not 3"),
        ([], {cores.BITWISE_SHARDS: "2"}, "at most 2 workers, not 3"),
    ],
)
def test_bad_options_start_nothing(script, options, variables, message):
    job = jobs.run([*options, script("print('ran')")], 3, env=variables, check=False)
    assert (job.returncode, job.stdout) == (2, "")
    assert message in job.stderr


def test_bitwise_mode_limits_threads_and_the_default_worker_count(script):
    program = script(f"print(os.environ['{cores.BITWISE_SHARDS}'], os.environ['OMP_NUM_THREADS'])")
    job = jobs.run(["--bitwise-shards", 4, program], 1, env={"OMP_NUM_THREADS": "3"})
    assert job.stdout == "4 1\n"
    command = [sys.executable, "-m", "launch", "--bitwise-shards", "1", program]
    assert subprocess.check_output(command, text=True, timeout=60) == "1 1\n"


TIPPED = """
import numpy as np
import dpt
workers = dpt.distributed.get_world_size()
weight = dpt.to_tensor(np.ones(100, "float32"), stop_gradient=False)
optimizer = dpt.optimizer.SGD(0.0, [weight])

@dpt.data_parallel
def step(x):
    tiny = 1 + x[:, 0] * 1e-8 - 1 if workers == 1 else x[:, 0] * 1e-8  # equal but for rounding
    (1e7 * dpt.nn.functional.relu(tiny * weight[0]).sum() + (x * weight).sum()).backward()
    optimizer.step()
    optimizer.clear_grad()

for (x,) in dpt.io.DataLoader(dpt.io.TensorDataset([np.ones((40, 100), "float32")]), batch_size=4):
    assert x.dtype == x.numpy().dtype == weight.dtype  # in a sharded batch too
    step(x * 1.1)
"""


@pytest.mark.slow
def test_doubtful_steps_are_settled_in_float64(script):
    job = check(script(TIPPED), 2)
    assert (job.returncode, job.stdout.count("ok in float64")) == (0, 3), job.stdout + job.stderr
