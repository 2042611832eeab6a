import errno
import hashlib
import json
import math
import pickle
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import dpt
from dpt import nn
from dpt.testing import runs
from tests import jobs

VERSION_1 = Path(__file__).with_name("version_1")
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def everything():
    return {
        "tensor": dpt.to_tensor(GRID),
        "arrays": [GRID.T, GRID[:, ::2], np.array(7), np.empty((0, 3), bool)],
        "bfloat16": np.array([1.5, -2], ml_dtypes.bfloat16),
        "scalars": (np.float32(0.1), np.float64(math.inf), np.uint64(2**63), np.True_),
        "python": [None, True, 2**70, -0.0, 0.1, 1.0, math.inf, -math.inf, math.nan, "é\n\ud800"],
        "keys": {1: "int", "1": "text", (1, 2.5): (), None: {}, "dict": {"tensor": "x"}},
        "bytes": b"\0\xff",
        "a.b": np.array([1]),
        "a": {"b": np.array([2])},
        "__metadata__": np.array([3]),
    }


def exactly(item):
    """Equal only for equal types, order and bits."""
    if isinstance(item, dpt.Tensor | np.ndarray | np.generic):
        array = np.asarray(item)
        return type(item), array.dtype.name, array.shape, array.tobytes()
    if isinstance(item, dict):
        return dict, exactly(list(item.items()))
    if isinstance(item, list | tuple):
        return type(item), [exactly(x) for x in item]
    return repr(item)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.parametrize(
    "item", [everything(), dpt.to_tensor([1]), dpt.zeros([2], "bfloat16"), 3, None, {}, GRID]
)
def test_what_is_saved_comes_back(path, item):
    dpt.save(item, str(path))
    assert exactly(dpt.load(path)) == exactly(item)


def test_version_1_opens():
    assert exactly(dpt.load(VERSION_1 / "everything.safetensors")) == exactly(everything())


def test_bfloat16_opens_in_a_process_that_has_not_used_it():
    code = "import dpt, sys; print(dpt.load(sys.argv[1])['bfloat16'].tolist())"
    job = jobs.run(["-c", code, VERSION_1 / "everything.safetensors"], 1, "cpu_num")
    assert job.stdout == "[1.5, -2.0]\n"


def test_byte_order_ragged_tensors_and_numpy_results(path):
    dpt.save([GRID.astype(">f4"), dpt.to_tensor([GRID[0], GRID[1, :1]])], path)
    swapped, ragged = dpt.load(path)
    assert exactly(swapped) == exactly(GRID)
    assert ragged.tolist() == [0, 1, 2, 3] and ragged._lengths.tolist() == [3, 1]
    assert exactly(dpt.load(path, return_numpy=True)[1]) == exactly([GRID[0], GRID[1, :1]])


def test_the_file_is_as_the_manual_specifies(path):
    dpt.save({"w": dpt.to_tensor(GRID), "n": (1, math.inf)}, path)
    raw = path.read_bytes()
    (length,) = struct.unpack_from("<Q", raw)
    metadata = json.loads(raw[8 : 8 + length])["__metadata__"]
    structure = '{"dict":[["w",{"tensor":"w"}],["n",{"tuple":[1,{"float":"inf"}]}]]}'
    hashed = f"{structure}\nw\nfloat32\n[2, 3]\n".encode() + raw[8 + length :]
    assert raw[8 + length :] == GRID.tobytes()
    assert metadata == {
        "dpt.version": "1",
        "dpt.structure": structure,
        "dpt.sha256": hashlib.sha256(hashed).hexdigest(),
    }


def test_weights_go_to_and_from_other_tools(path):
    model = nn.Sequential(nn.Linear(2, 3))
    dpt.save(model.state_dict(), path)
    assert safetensors.numpy.load_file(path).keys() == {"0.weight", "0.bias"}
    safetensors.numpy.save_file({"0.weight": GRID, "ids": np.ones(1, "u4")}, path, {"format": "pt"})
    expected = {"0.weight": dpt.to_tensor(GRID), "ids": np.ones(1, "u4")}
    assert exactly(dict(sorted(dpt.load(path).items()))) == exactly(expected)


def test_a_type_that_numpy_lacks_is_named(path):
    header = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"\0")
    with pytest.raises(ValueError, match="'w' as F8_E4M3"):
        dpt.load(path)


def test_no_changed_byte_and_no_cut_goes_unnoticed(path):
    dpt.save({"w": GRID, "epoch": 3}, path)
    raw = path.read_bytes()
    flipped = [raw[:i] + bytes([raw[i] ^ 1]) + raw[i + 1 :] for i in range(len(raw))]
    for damaged in (*flipped, *(raw[:i] for i in range(len(raw))), pickle.dumps(GRID)):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"state\.safetensors is damaged"):
            dpt.load(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    safetensors.numpy.save_file({}, path, {"dpt.version": "3"})
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade dpt"):
        dpt.load(path)


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"a": [0, {1}]}, r"\['a'\]\[1\], of type set"),
        ({"model": nn.Layer()}, r"Save its state_dict\(\)"),
        (np.array(["text"]), "not real numbers"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (looped(), "holds itself"),
        ("x" * 40_000_001, "limit is 40,000,000"),
    ],
    ids=range(6),
)
def test_what_cannot_be_saved_leaves_the_old_file(path, item, message):
    dpt.save(1, path)
    with pytest.raises((TypeError, ValueError), match=message):
        dpt.save(item, path)
    assert dpt.load(path) == 1


def test_bad_paths_are_named(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        dpt.load(path)
    with pytest.raises(IsADirectoryError):
        dpt.load(path.parent)
    dpt.save(1, path)
    with pytest.raises(OSError, match="inside") as caught:
        dpt.save(1, path / "inside")
    assert caught.value.errno == errno.ENOTDIR


def test_a_check_writes_nothing(path):
    with runs.Run(1).watching():
        dpt.save(1, path)
    assert not path.exists()
