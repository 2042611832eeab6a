import contextlib
import os
import pty
import re
import subprocess
import termios

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import jobs
from tests.dataset.idx_files import write_folder
from tests.examples.output import is_only_progress

EXAMPLE = jobs.ROOT / "examples" / "mnist.py"


def results(text):
    """A row of loss and accuracy for each epoch."""
    return np.array(re.findall(r"loss ([\d.]+), test accuracy ([\d.]+)%", text), float)


@pytest.fixture(scope="module")
def alone():
    return jobs.run([EXAMPLE], 1, "cpu_num", env={"CPU_NUM": ""})


def test_it_learns_the_bundled_sample(alone):
    assert alone.stdout.startswith("Data: the bundled MNIST sample, 4,000 images to train and 1,0")
    assert len(results(alone.stdout)) == 5
    assert results(alone.stdout)[-1, 1] >= 90
    assert is_only_progress(alone.stderr)


@pytest.mark.parametrize("way", jobs.WAYS)
def test_two_workers_print_the_same(alone, way):
    job = jobs.run([EXAMPLE], 2, way)
    assert re.sub(r"loss [\d.]+", "", job.stdout) == re.sub(r"loss [\d.]+", "", alone.stdout)
    # Sums in another order may round to the neighbouring last digit.
    assert_allclose(results(job.stdout), results(alone.stdout), rtol=0, atol=1.01e-4)
    assert is_only_progress(job.stderr)


@pytest.mark.slow
def test_it_resumes_from_its_checkpoint(alone, tmp_path):
    jobs.run([EXAMPLE, "--checkpoint", tmp_path, "--epochs", 1], 1, "cpu_num")
    job = jobs.run([EXAMPLE, "--checkpoint", tmp_path], 1, "cpu_num")
    assert job.stdout.splitlines()[2:] == alone.stdout.splitlines()[2:]


def test_it_prints_any_folders_name_where_output_is_ascii(tmp_path):
    (folder := tmp_path / "données").mkdir()
    write_folder(folder)
    program, variables = [EXAMPLE, "--data", folder, "--epochs", 1], {"PYTHONIOENCODING": "ascii"}
    assert str(folder) in jobs.run(program, 1, "cpu_num", variables, encoding="utf-8").stdout


def test_a_terminal_shows_a_progress_bar(tmp_path):
    write_folder(tmp_path, count=130)
    arguments, _ = jobs.command([EXAMPLE, "--data", tmp_path, "--epochs", 2], 2, "shm")
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    shown = b""
    with subprocess.Popen(arguments, stdin=terminal, stdout=terminal, stderr=terminal) as job:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how Linux reports the end of a terminal's output
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    text = shown.decode()
    assert job.returncode == 0, text
    assert f"Data: {tmp_path}, 130 images" in text
    assert len(re.findall(r"epoch \d: +0%\|.*?\| 0/3", text)) == len(results(text)) == 2


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        (None, [], "has no train-images-idx3-ubyte"),
        (None, ["--epochs", 0], "--epochs must be at least 1"),
        ({"side": 5}, [], "28 x 28"),
        ({"count": 0}, [], "28 x 28"),
    ],
)
def test_bad_options_give_a_plain_error(tmp_path, folder, options, message):
    if folder:
        write_folder(tmp_path, **folder)
    job = jobs.run([EXAMPLE, "--data", tmp_path, *options], 1, "cpu_num", check=False)
    assert job.returncode and message in job.stderr and "Traceback" not in job.stderr


@pytest.mark.slow
def test_tensorboard_gets_each_epochs_accuracy_once(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    job = jobs.run([EXAMPLE, "--epochs", 2, "--tensorboard", tmp_path], 2)
    logged = {}
    for path in tmp_path.iterdir():
        data = path.read_bytes()
        while data:  # a length, its checksum, an event, and its checksum
            length = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            logged |= {(x.tag, event.step): x.simple_value for x in event.summary.value}
    assert len(logged) == 4
    assert f"{logged['test/accuracy', 2]:.2%}" == job.stdout.split()[-1]
