"""Saving and restoring hold no second copy of the state, and keep their other promises."""

import errno
import json
import os
import struct
import tempfile
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import dpt
from dpt import nn
from dpt.checkpoint import index, writing
from tests import jobs
from tests.checkpoint.test_file import everything

WIDTH, DEPTH = 256, 32
WEIGHT_BYTES = 4 * WIDTH * WIDTH * DEPTH


class Wide:
    """Its matrices are large enough to wait on disk during a restore."""

    def __init__(self, folder, seed=1, decorate=lambda f: f, depth=2, **more):
        dpt.seed(seed)
        self.model = model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))
        self.optimizer = optimizer = dpt.optimizer.Adam(parameters=model.parameters())
        self.average = {"weight": model[0].weight.detach() * 2}

        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        self._step = decorate(step)
        parts = {"model": model, "optimizer": optimizer, "average": self.average}
        self.checkpointer = dpt.Checkpointer(folder, keep=1, **parts, **more)

    def step(self):
        self._step(np.linspace(0, 1, 4 * WIDTH, dtype=np.float32).reshape(4, -1))
        return self

    def bits(self):
        entries = self.optimizer.state_dict()["parameters"]
        moments = [x for entry in entries for x in entry["state"].values()]
        tensors = *self.model.parameters(), *moments, self.average["weight"]
        return [x.numpy().tobytes() for x in tensors]


def added_bytes(work):
    before = tracemalloc.get_traced_memory()[0]
    tracemalloc.reset_peak()
    work()
    return tracemalloc.get_traced_memory()[1] - before


def test_nothing_holds_a_second_copy(tmp_path):
    run = Wide(tmp_path, decorate=dpt.data_parallel, depth=DEPTH).step()
    tracemalloc.start()
    try:
        save, restore = run.checkpointer.save, run.checkpointer.restore
        for work in (save, restore, save, lambda: dpt.save(run.model.state_dict(), tmp_path / "w")):
            assert added_bytes(work) < WEIGHT_BYTES / 2
            run.step()
        loading = added_bytes(lambda: run.model.set_state_dict(dpt.load(tmp_path / "w")))
        assert loading < 1.2 * WEIGHT_BYTES
        fresh = Wide(tmp_path, depth=DEPTH)
        assert added_bytes(fresh.checkpointer.restore) < 2.5 * WEIGHT_BYTES  # the two moments
    finally:
        tracemalloc.stop()


def test_the_bytes_are_those_that_the_library_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "PIECE_BYTES", 8)
    kinds = {name: np.arange(3).astype(name) for name in index.DTYPES.values() if name[0] != "c"}
    cube = np.arange(60.0).reshape(3, 4, 5).transpose(2, 0, 1)
    dpt.save([everything(), kinds, {'é"\n\x7f': cube}], path := tmp_path / "file")
    with safetensors.safe_open(path, "np") as file:
        arrays, metadata = file.get_tensors(), file.metadata()
    assert np.array_equal(arrays['2.é"\n\x7f'], cube)

    def without_metadata(raw):  # the library shuffles its entries
        (length,) = struct.unpack_from("<Q", raw)
        header = json.loads(raw[8 : 8 + length])
        return length, header.pop("__metadata__"), list(header.items()), raw[8 + length :]

    expected = safetensors.numpy.save(arrays, metadata)
    assert without_metadata(path.read_bytes()) == without_metadata(expected)


def test_a_checkpoint_holds_what_the_state_dicts_do(tmp_path):
    run = Wide(tmp_path).step()
    saved = dpt.load(run.checkpointer.save())["parts"]["optimizer"]
    dpt.save(saved, tmp_path / "a")
    dpt.save(run.optimizer.state_dict(), tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize("can_spill", [True, False])
@pytest.mark.parametrize("trouble", [OSError(errno.EIO, "Bad disk"), KeyboardInterrupt(), "cut"])
def test_a_restore_that_fails_halfway_changes_nothing(tmp_path, monkeypatch, trouble, can_spill):
    path = Wide(tmp_path).step().checkpointer.save()
    run, read_into = Wide(tmp_path, seed=2).step().step(), index.StoredArrays.read_into
    before = run.bits()

    def failing(file, name, array):
        if name == "parts.optimizer.parameters.2.state.moment1":
            if trouble != "cut":
                raise trouble
            os.truncate(path, 100)
        read_into(file, name, array)

    def full(**options):
        return open("/dev/full", "r+b")

    monkeypatch.setattr(index.StoredArrays, "read_into", failing)
    if not can_spill:
        monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(ValueError if trouble == "cut" else type(trouble)):
        run.checkpointer.restore()
    assert run.bits() == before


def test_a_part_may_keep_the_tensors_that_it_is_given(tmp_path):
    class Keeper(nn.Linear):
        def set_state_dict(self, state):
            self.given = state

    first, second, spare = Keeper(WIDTH, WIDTH), Keeper(WIDTH, WIDTH), {}
    dpt.Checkpointer(tmp_path, keeper=first, spare={"x": [dpt.ones([WIDTH, WIDTH])]}).save()
    dpt.Checkpointer(tmp_path, keeper=second, spare=spare).restore()
    assert np.array_equal(second.given["weight"], first.weight)
    assert float(spare["x"][0].sum()) == WIDTH * WIDTH


RESTORING_JOB = """
import sys, psutil, dpt
model = dpt.nn.Sequential(*(dpt.nn.Linear(1000, 1000) for _ in range(20)))
checkpointer = dpt.Checkpointer(sys.argv[1], model=model)
checkpointer.save()
before = psutil.Process().memory_full_info().uss
assert checkpointer.restore()
freed = before - psutil.Process().memory_full_info().uss
assert freed > 60e6 or dpt.distributed.get_rank() == 0, freed  # rank 0 wrote the copy
"""


@pytest.mark.slow
def test_workers_give_back_the_weights_that_a_shared_copy_replaces(tmp_path):
    (script := tmp_path / "job.py").write_text(RESTORING_JOB)
    assert jobs.run([script, tmp_path / "saved"], 2).returncode == 0
