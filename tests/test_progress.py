import io
import itertools
import re

import numpy as np
import pytest

import dpt
from dpt import progress


@pytest.fixture
def clock(monkeypatch):
    """Each batch takes four seconds."""
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])

    def run(batches, title):
        for number, _ in enumerate(shown := dpt.Progress(batches, title)):
            now[0] += 4
            shown.note(loss=dpt.to_tensor(1 / (number + 1)))

    return run


def test_a_log_gets_plain_lines(clock, capsys):
    clock(dpt.io.DataLoader(dpt.io.TensorDataset([np.ones((160, 2))]), batch_size=40), "epoch 1")
    assert capsys.readouterr() == (
        "",
        "epoch 1: batch 3 of 4: 10 samples/s, loss 0.3333\n"
        "epoch 1: batch 4 of 4: 10 samples/s, loss 0.25\n",
    )


@pytest.mark.parametrize("batch", [{"x": np.ones((8, 3))}, ([np.ones(2)] * 8, np.ones(8))])
def test_streams_dicts_and_ragged_batches_are_counted(batch, clock, capsys):
    clock(itertools.repeat(batch, 2), "")
    assert capsys.readouterr().err == "batch 2: 2 samples/s, loss 0.5\n"


def test_a_terminal_gets_a_bar(clock, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    clock([np.ones(8)] * 2, "epoch 1")
    assert re.search(r"\repoch 1: +50%.*1/2.*2 samples/s, loss 1\b", terminal.getvalue())
    assert "\n" not in terminal.getvalue()


def test_it_has_the_length_of_its_batches():
    assert len(dpt.Progress([1, 2, 3])) == 3
    assert list(dpt.Progress(iter([1, 2]))) == [1, 2]
