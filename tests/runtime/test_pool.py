"""CPU_NUM: the script runs once, and worker processes come and go unseen."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

import dpt
from dpt import static
from dpt.runtime.driver import current_workers
from tests import jobs

X = np.array([1, 2, 3, 4, 10], np.float32)

SCRIPT = """
import sys, numpy as np, dpt
from dpt.runtime.driver import current_workers
total = dpt.data_parallel(lambda x: x.sum())(np.arange(5)).item()
print(total, dpt.distributed.get_rank(), dpt.distributed.get_world_size())
print(*[worker.pid for worker in current_workers().processes], flush=True)
sys.stdin.read()
"""


def descent():
    """A step that takes the mean of its input, 4 for X, off a weight, and returns the old one."""
    weight = dpt.to_tensor(0.0, stop_gradient=False)
    optimizer = dpt.optimizer.SGD(1.0, parameters=[weight])

    @dpt.data_parallel
    def step(x):
        before = dpt.mean(weight + 0 * x)  # from every worker's copy
        dpt.mean(weight * x).backward()
        optimizer.step()
        optimizer.clear_grad()
        return round_off(before)

    return step


def round_off(x):
    return dpt.floor(x + 0.5)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_script_runs_once_and_leaves_no_worker(is_killed, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env={**os.environ, "CPU_NUM": "3", "PYTHONPATH": str(jobs.ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as script:
        assert script.stdout.readline() == "10 0 1\n"
        workers = script.stdout.readline().split()
        assert list(map(is_running, workers)) == [True, True]
        processes = [psutil.Process(int(pid)) for pid in workers]
        if is_killed:
            script.kill()
        assert script.communicate(timeout=60) == ("", "")
    jobs.await_end(processes)


@pytest.mark.parametrize("text", ["0", "abc", "-2", "1.5"])
def test_a_bad_value_is_an_error_that_changes_nothing(text, monkeypatch):
    step = descent()
    monkeypatch.setenv("CPU_NUM", text)
    with pytest.raises(ValueError, match=f"CPU_NUM .*'{text}'"):
        step(X)
    monkeypatch.delenv("CPU_NUM")
    assert step(X).item() == 0


def test_it_may_change_between_steps(monkeypatch):
    step = descent()
    for number, (text, size) in enumerate([(" 2 ", 2), ("", 1), ("2", 2), ("3", 3), ("2", 2)]):
        monkeypatch.setenv("CPU_NUM", text)
        assert step(X).item() == -4 * number
        assert current_workers().group.size == size


def test_the_same_workers_serve_many_programs_and_scopes(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    pool, executor, runs = current_workers(), static.Executor(), []
    dpt.enable_static()
    for width in (2, 300):
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup):
            loss = dpt.mean(static.nn.fc(static.data("x", [-1, 1], "float32"), width) ** 2)
            dpt.optimizer.Momentum(0.01, 0.9).minimize(loss)
        compiled = static.CompiledProgram(main)
        for seed in (1, 2):
            scopes = static.Scope(), static.Scope()
            for scope in scopes:
                dpt.seed(seed)
                executor.run(startup, scope=scope)
            runs.append((main, compiled, loss, scopes))
    for main, compiled, loss, (plain, shared) in runs * 3:
        expected = executor.run(main, {"x": X[:, None]}, [loss], scope=plain)
        found = executor.run(compiled, {"x": X[:, None]}, [loss], scope=shared)
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert current_workers() is pool


def test_a_killed_worker_is_reported_and_replaced(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    step = descent()
    step(X)
    current_workers().processes[0].kill()
    with pytest.raises(RuntimeError, match="pool worker ended with status -9"):
        step(X)
    assert [step(X).item(), step(X).item()] == [-4, -8]


def test_steps_go_on_after_an_interrupt(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    step = descent()
    step(X)
    (worker,) = current_workers().processes
    worker.send_signal(signal.SIGSTOP)  # so that the interrupt lands inside the step
    os.waitpid(worker.pid, os.WUNTRACED)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(
                0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]
            ).start()
            step(X)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not is_running(worker.pid)
    assert [step(X).item(), step(X).item()] == [-4, -8]


def test_workers_free_the_state_of_dropped_steps(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    (worker,), size = current_workers().processes, 2**23

    def resident_after_a_step():
        table = dpt.ones([size // 4])
        dpt.data_parallel(lambda x: x.sum() + table[0])(X)
        return int(Path(f"/proc/{worker.pid}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGESIZE"
        )

    resident = [resident_after_a_step() for _ in range(20)]
    assert resident[-1] - resident[3] < 3 * size


def test_threads_may_take_steps_at_once(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    seen = [[], []]

    def train(into):
        step = descent()
        into += [step(X).item() for _ in range(50)]

    threads = [threading.Thread(target=train, args=[into]) for into in seen]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [list(range(0, -200, -4))] * 2


def test_workers_outlive_a_schedulers_signals(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    step = descent()
    step(X)
    (worker,) = current_workers().processes
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        worker.send_signal(number)
    assert [step(X).item(), step(X).item()] == [-4, -8]
    assert worker.poll() is None


def test_a_stalled_worker_is_reported_and_replaced(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    current_workers().close()
    monkeypatch.setenv("DPT_TIMEOUT", "600")
    step = descent()
    step(X)
    monkeypatch.delenv("DPT_TIMEOUT")
    monitor = current_workers().group._barrier._monitor
    assert monitor._timeout == 600
    monitor._timeout = 0.1  # only now, since a worker may be slow to start
    current_workers().processes[0].send_signal(signal.SIGSTOP)
    with pytest.raises(RuntimeError, match="rank 1 has been stopped by a signal"):
        step(X)
    assert step(X).item() == -4


CELL = """
import numpy as np, dpt
from dpt.runtime.driver import current_workers
step = dpt.data_parallel(lambda x: x.sum())
print(step(np.arange(5)).item(), current_workers().group.size)
"""


@pytest.mark.slow
def test_a_notebook_runs_a_cell_twice_and_survives_an_interrupt(tmp_path):
    variables = {"CPU_NUM": "2", "PYTHONPATH": str(jobs.ROOT), "IPYTHONDIR": str(tmp_path)}
    manager, client = start_new_kernel(env=os.environ | variables, cwd=tmp_path)

    def run(cell, on_output=lambda: None):
        texts = []

        def hear(message):
            if message["msg_type"] == "stream":
                texts.append(message["content"]["text"])
                on_output()

        reply = client.execute_interactive(cell, output_hook=hear, timeout=60, stop_on_error=False)
        return reply["content"].get("ename") or "".join(texts)

    try:
        assert [run(CELL), run(CELL)] == ["10 2\n"] * 2
        endless = "print(end='.', flush=True)\nwhile True: step(np.arange(5))"
        assert run(endless, manager.interrupt_kernel) == "KeyboardInterrupt"
        assert run(CELL) == "10 2\n"
        workers = psutil.Process(manager.provisioner.pid).children()
        assert len(workers) == 1
        spawned = "def f(k): return k * int(step(np.arange(5))) + dpt.distributed.get_rank()\n"
        spawned += "print(dpt.distributed.spawn(f, [2], nprocs=2))"
        assert run(spawned) == "[20, 21]\n"
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    jobs.await_end(workers)
