import json
import re

import pytest

from tests import jobs

SCRIPT = """\
import time, numpy as np, dpt
class Slow(dpt.io.Dataset):
    def __len__(self): return 12
    def __getitem__(self, i):
        time.sleep(0.1 * (i % 2))  # the rows of rank 1
        return np.ones(512, "float32")
layer = dpt.nn.Linear(512, 512)
optimizer = dpt.optimizer.SGD(0.1, layer.parameters())
@dpt.data_parallel
def step(x):
    loss = layer(x).mean()
    optimizer.minimize(loss)
    optimizer.clear_grad()
for x in dpt.io.DataLoader(Slow(), batch_size=2):
    step(x)
"""


def profile(folder, way):
    (folder / "job.py").write_text(SCRIPT)
    if way in jobs.LAUNCHED:
        job = jobs.run(["--profile", "out.json", "job.py"], 2, way, cwd=folder)
    else:
        job = jobs.run(["job.py"], 2, way, {"DPT_PROFILE": "out.json"}, cwd=folder)
    return job.stderr, json.loads((folder / "out.json").read_text())["traceEvents"]


@pytest.mark.parametrize("way", jobs.LAUNCHED)
def test_a_slow_reader_shows_as_its_own_wait_for_data_and_its_peers_wait_for_it(way, tmp_path):
    text, events = profile(tmp_path, way)
    assert "over 5 steps" in text
    rows = [list(map(float, row.split())) for row in re.findall(r"^ +[01] +\d.*$", text, re.M)]
    (_, whole, *shares), (_, _, _, _, their_wait, their_data, _) = rows
    compute, communication, wait, data, _ = shares
    assert sum(shares) == pytest.approx(whole, abs=0.01)
    assert compute > 0 and communication > 0
    assert their_data > data and wait > their_wait
    assert re.search(r"matmul +.*job.py:11", text)

    steps = [[e for e in events if e["name"] == "step" and e["pid"] == pid] for pid in (1, 2)]
    assert list(map(len, steps)) == [6, 6]
    for ours, theirs in zip(*steps, strict=True):  # on one clock, a step overlaps its twin
        assert ours["ts"] < theirs["ts"] + theirs["dur"] + 50_000
    assert min(event["ts"] for event in events if "ts" in event) == 0


def test_a_file_that_cannot_be_written_is_refused_before_training(tmp_path):
    job = jobs.run(["--profile", tmp_path / "missing/out.json", __file__], check=False)
    assert job.returncode == 2 and "writable folder" in job.stderr


def test_with_helpers_the_script_is_profiled(tmp_path):
    text, events = profile(tmp_path, "cpu_num")
    assert "over 5 steps" in text
    assert {"compute", "waiting for peers", "waiting for data"} <= {e.get("cat") for e in events}
