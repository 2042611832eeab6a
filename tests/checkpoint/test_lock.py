"""One job writes to a folder at a time."""

import errno
import fcntl
import gc
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

import dpt
from dpt.checkpoint import lock
from tests.checkpoint.machine import BATCHES, Counter, on_disk

WRITER = """
import os, sys, dpt
checkpointer = dpt.Checkpointer(sys.argv[1], progress={"x": 1})
checkpointer.restore()
checkpointer.save()
if os.fork():  # the child outlives it
    print("saved", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("is_started_by_a_writer", [False, True])
def test_a_second_writer_is_refused_until_the_first_is_killed(
    tmp_path, monkeypatch, is_started_by_a_writer
):
    progress = {}
    second = dpt.Checkpointer(tmp_path, progress=progress)
    if is_started_by_a_writer:
        second.save()
    command, pipe = [sys.executable, "-c", WRITER, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as first:
        assert first.stdout.readline() == "saved\n"
        assert second.restore() and progress == {"x": 1}
        before, named = sorted(os.listdir(tmp_path)), f"{first.pid} on {socket.gethostname()}"
        with monkeypatch.context() as patch:
            patch.setattr(lock, "_PATIENCE_SECONDS", 0)
            for write in (second.save, lambda: second.save_every(minutes=1)):
                with pytest.raises(OSError, match=f"Another job saves.*process {named}"):
                    write()
        assert sorted(os.listdir(tmp_path)) == before
        first.send_signal(signal.SIGKILL)
        assert second.save().name not in before


def test_checkpointers_of_one_process_share_the_lock_and_the_last_removes_it(tmp_path):
    folder, link = tmp_path / "run", tmp_path / "link"
    first = Counter(folder).train(1)
    link.symlink_to(folder)
    second = Counter(link)
    assert second.restore() and second.train(1).steps == 6
    shutil.rmtree(folder)
    first.save()
    assert (folder / ".lock").exists()
    del first, second
    gc.collect()
    assert os.listdir(folder) == ["checkpoint-000001.safetensors"]


@pytest.mark.parametrize("epochs", [0, 1])
def test_an_evaluator_leaves_the_folder_alone_on_a_signal(tmp_path, capsys, epochs):
    """Before the first checkpoint only the lock tells it from a run that has yet to train."""
    Counter(tmp_path).train(epochs)
    gc.collect()
    with open(tmp_path / ".lock", "w") as held:
        if not epochs:
            fcntl.flock(held, fcntl.LOCK_EX)
        before, evaluator = sorted(os.listdir(tmp_path)), Counter(tmp_path)
        evaluator.restore()
        for _ in evaluator.loader:
            signal.raise_signal(signal.SIGUSR1)
    assert sorted(os.listdir(tmp_path)) == before
    assert capsys.readouterr().err.count("had nothing newer to save") == BATCHES


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    run = Counter(tmp_path).train(2)
    assert sorted(os.listdir(tmp_path)) == list(on_disk(run.checkpointer.folder)) != []
