import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import dpt
from dpt.distributed import barrier, get_rank, get_world_size, spawn
from tests import jobs


def train(rows):
    dpt.seed(1)
    layer = dpt.nn.Linear(2, 1)
    optimizer = dpt.optimizer.SGD(0.1, layer.parameters())
    dpt.data_parallel(lambda x: optimizer.minimize(layer(x).mean()))(rows)
    print("trained")
    return get_rank(), get_world_size(), layer.weight


@pytest.mark.parametrize("backend", jobs.LAUNCHED)
def test_results_come_back_in_rank_order_and_equal_one_workers(backend, capsys):
    rows = np.arange(10, dtype="float32").reshape(5, 2)
    results = spawn(train, [rows], 2, backend=backend)
    assert capsys.readouterr().out.count("trained") == 2
    assert [result[:2] for result in results] == [(0, 2), (1, 2)]
    for _, _, weight in results:
        np.testing.assert_allclose(weight, train(rows)[2], 1e-6)


def test_a_model_and_a_step_that_have_run_here_go_on_there():
    layer, rows = dpt.nn.Linear(2, 1), np.ones((3, 2), "float32")
    optimizer = dpt.optimizer.Adam(0.1, parameters=layer.parameters())

    @dpt.data_parallel
    def step(x):
        optimizer.minimize(loss := (layer(x) ** 2).mean())
        optimizer.clear_grad()
        return loss

    step(rows)
    (losses,) = spawn(lambda: [step(rows) for _ in range(2)], nprocs=1)
    assert losses == [step(rows) for _ in range(2)]


def test_a_workers_exception_is_raised_with_its_traceback():
    class Own(KeyError):
        pass

    def fail():
        if get_rank() == 1:
            raise Own("missing")
        barrier()

    with pytest.raises(Own, match=r"(?s)missing.*Raised on rank 1.*in fail"):
        spawn(fail, nprocs=2)


def test_an_exception_that_cannot_travel_is_described():
    def fail():
        raise ValueError(threading.Lock())

    with pytest.raises(RuntimeError, match="ValueError: <unlocked"):
        spawn(fail, nprocs=1)


def test_a_killed_worker_is_reported():
    with pytest.raises(RuntimeError, match="status 137"):
        spawn(lambda: os.kill(os.getpid(), signal.SIGKILL), nprocs=1)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="nprocs"):
        spawn(print, nprocs=0)
    with pytest.raises(TypeError, match="a function, not NoneType"):
        spawn(None)
    for args in 2, "data.csv":
        with pytest.raises(TypeError, match=rf"as in \[{args!r}\].*nprocs"):
            spawn(print, args)
    with pytest.raises(RuntimeError, match="already a worker"):
        spawn(spawn, [print], 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_workers_do_not_outlive_their_caller(number):
    script = (
        "import dpt, time\n"
        "dpt.distributed.spawn(lambda: print('ready') or time.sleep(200), nprocs=2)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as caller:
        assert b"ready" in caller.stdout.readline() and b"ready" in caller.stdout.readline()
        others = psutil.Process(caller.pid).children(recursive=True)
        caller.send_signal(number)
    _, alive = psutil.wait_procs(others, timeout=30)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
