import io
import itertools
import os
import re
import termios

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


@pytest.mark.parametrize(
    "batch",
    [
        {"x": np.ones((8, 3))},
        ([np.ones(2)] * 8, np.ones(8)),
        (0, np.ones(8)),  # from enumerate
        {"text": ["a sentence"] * 8, "label": np.ones(8)},
    ],
)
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


@pytest.mark.parametrize("wrap", [list, iter])
def test_the_loss_fits_in_80_columns(wrap, monkeypatch):
    screen, line = os.openpty()
    termios.tcsetwinsize(line, (24, 80))
    with open(screen, "rb", buffering=0) as reader, open(line, "w") as terminal:
        monkeypatch.setattr("sys.stderr", terminal)
        for _ in (shown := dpt.Progress(wrap([np.ones(64)] * 1000), "epoch 10")):
            shown.note(loss=0.012345678)
        print("over", file=terminal, flush=True)
        seen = b""
        while b"over" not in seen:
            seen += reader.read(4096)
    assert b"loss 0.01235" in seen


def test_what_can_be_noted(capsys):
    for _ in (shown := dpt.Progress([1])):
        shown.note(step=123456, phase="warm-up", loss=np.array([0.5]), gap=float("nan"))
        for value, kind in (dpt.ones([8, 1]), r"shape \[8, 1\]"), (None, "NoneType"):
            with pytest.raises(TypeError, match=f"loss must be one number.*not {kind}"):
                shown.note(loss=value)
    assert capsys.readouterr().err.endswith("step 123456, phase warm-up, loss 0.5, gap nan\n")


def test_it_has_the_length_of_its_batches():
    assert len(dpt.Progress([1, 2, 3])) == 3
    assert list(dpt.Progress(iter([1, 2]))) == [1, 2]
