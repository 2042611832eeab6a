import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import dpt
from dpt import nn
from tests import jobs
from tests.checkpoint.training import Run


def numbers(folder):
    return sorted(int(x.stem.removeprefix("checkpoint-")) for x in folder.glob("checkpoint-*"))


def counting(folder, saves, keep=3):
    progress = {}
    checkpointer = dpt.Checkpointer(folder, keep, progress=progress)
    paths = []
    for progress["count"] in range(1, saves + 1):
        paths.append(checkpointer.save())
    return checkpointer, progress, paths


@pytest.mark.filterwarnings("ignore:This save begins|Restored checkpoint")
def test_only_the_last_are_kept_and_a_killed_saves_draft_is_cleared(tmp_path):
    drafts = [
        tmp_path / ".unfinished-a/checkpoint-000009.safetensors",
        tmp_path / ".unfinished-b/x",
    ]
    for draft in drafts:
        draft.parent.mkdir()
        draft.touch()
    counting(tmp_path, 3, keep=None)
    checkpointer, _, _ = counting(tmp_path, 2, keep=1)
    assert numbers(tmp_path) == [1, 2, 3, 5]  # a run that did not resume deletes only its own
    checkpointer.restore()
    checkpointer.save()
    assert numbers(tmp_path) == [1, 2, 3, 6]  # and so does one that goes on from it
    assert [draft.parent.exists() for draft in drafts] == [False, True]


def test_a_truncated_checkpoint_is_skipped_aloud_and_does_not_count_as_kept(tmp_path):
    _, _, paths = counting(tmp_path, 3)
    os.truncate(paths[2], 50)
    checkpointer, progress, _ = counting(tmp_path, 0, keep=2)
    with pytest.warns(RuntimeWarning, match=r"back to checkpoint-000002.*000003\S* is dam") as said:
        assert checkpointer.restore()
    assert progress == {"count": 2} and said[0].filename == __file__
    checkpointer.save()
    assert numbers(tmp_path) == [2, 3, 4]


def test_if_all_are_damaged_the_run_does_not_start_afresh(tmp_path):
    checkpointer, _, paths = counting(tmp_path, 2)
    for path in paths:
        path.write_bytes(b"")
    with pytest.raises(ValueError, match=r"No checkpoint in .* is whole"):
        checkpointer.restore()


def test_a_newer_or_foreign_checkpoint_is_neither_skipped_nor_pruned(tmp_path):
    _, _, paths = counting(tmp_path, 4, keep=None)
    dpt.Checkpointer(tmp_path / "other", model=nn.Linear(1, 1)).save().replace(paths[0])
    safetensors.numpy.save_file({}, paths[2], {"dpt.version": "3"})
    paths[3].rename(tmp_path / "last")
    with pytest.raises(ValueError, match="Upgrade dpt"):
        counting(tmp_path, 0)[0].restore()
    (tmp_path / "last").rename(paths[3])
    checkpointer, _, _ = counting(tmp_path, 0, keep=1)
    checkpointer.restore()
    checkpointer.save()
    assert numbers(tmp_path) == [1, 3, 5]


class Picky:
    def __init__(self, name):
        self.name = name

    def state_dict(self):
        return {"name": self.name}

    def set_state_dict(self, state):
        if state["name"] != self.name:
            raise KeyError(state["name"])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"width": 5, "z": Picky("a")}, r"'table.weight' is float32\[23, 5\] in the checkpoint"),
        ({}, "It has the parts"),
        ({"z": Picky("b")}, "'b'"),
    ],
)
def test_another_runs_checkpoint_changes_nothing(tmp_path, other, message):
    expected = Run(tmp_path).train().outcome()
    Run(tmp_path, seed=2, **other).save_at("step 3")
    run = Run(tmp_path, z=Picky("a"))

    def at(place):
        if place in ("step 7", "epoch 2"):
            with pytest.raises((ValueError, KeyError), match=message):
                run.checkpointer.restore()

    assert run.train(at).outcome() == expected


@pytest.mark.parametrize("part", [lambda model: model, nn.Layer.state_dict])
def test_a_model_with_a_layer_more_is_refused(tmp_path, part):
    dpt.Checkpointer(tmp_path, model=part(nn.Sequential(nn.Linear(1, 1)))).save()
    longer = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"'1\.weight' is missing in the checkpoint"):
        dpt.Checkpointer(tmp_path, model=part(longer)).restore()


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="keep must be at least 1"):
        dpt.Checkpointer(tmp_path, 0, progress={})
    with pytest.raises(TypeError, match=r"'epoch', of type int.*Put it in a dict"):
        dpt.Checkpointer(tmp_path, epoch=3)
    optimizer = dpt.optimizer.Adam(parameters=nn.Linear(1, 1).parameters())
    with pytest.raises(TypeError, match="Pass the optimizer itself"):
        dpt.Checkpointer(tmp_path, optimizer=optimizer.state_dict())
    with pytest.raises(TypeError, match="Name the parts"):
        dpt.Checkpointer(tmp_path)
    checkpointer = dpt.Checkpointer(tmp_path, progress={})
    with pytest.raises(RuntimeError, match="between steps"):
        dpt.data_parallel(lambda x: checkpointer.save())(np.ones(1))
    with pytest.raises(NotADirectoryError):
        dpt.Checkpointer(checkpointer.save(), progress={}).restore()


FILL_THE_DISK = """
import errno, gc, os, subprocess, sys, numpy, dpt, pytest
state = {"x": numpy.ones(10)}
checkpointer = dpt.Checkpointer(sys.argv[1], keep=1, state=state)
first = checkpointer.save()
state["x"] = numpy.ones(100_000)
with pytest.raises(OSError, match="checkpoint-000002") as caught:
    checkpointer.save()
assert caught.value.errno == errno.ENOSPC and {*os.listdir(sys.argv[1])} == {".lock", first.name}
assert checkpointer.restore() and len(state["x"]) == 10
del checkpointer, caught  # their lock is open for writing
checkpointer = dpt.Checkpointer(sys.argv[1], state=state)
gc.collect()
subprocess.run(["mount", "-o", "remount,bind,ro", sys.argv[1]], check=True)
with pytest.warns(RuntimeWarning, match="is not writable") as said:
    assert checkpointer.restore() and said[0].filename == "<string>"
"""


def test_a_full_or_read_only_disk_leaves_the_earlier_checkpoint(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64k tmpfs "$0" && "$@"']
    if not shutil.which("unshare") or subprocess.run([*mounted, tmp_path, "true"]).returncode:
        pytest.skip("this user may not mount a tmpfs in a namespace")
    program = [sys.executable, "-c", FILL_THE_DISK, tmp_path]
    subprocess.run([*mounted, tmp_path, *program], cwd=jobs.ROOT, check=True)
