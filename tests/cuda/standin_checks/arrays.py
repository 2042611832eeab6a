"""Run by test_standin.py, with the stand-in on the path."""

import cupy
import numpy as np
import pytest
from ml_dtypes import bfloat16

HOST = np.arange(6, dtype="f4").reshape(2, 3)
INDEX = np.array([1, 0, 1])

AS_NUMPY = [
    lambda xp, x, i: (2 - x * 0.5).sum(0, keepdims=True),
    lambda xp, x, i: x.T.reshape(-1)[::-2],
    lambda xp, x, i: x[1, 2],
    lambda xp, x, i: x[i, ..., None],
    lambda xp, x, i: x[x > 2],
    lambda xp, x, i: x.take(i, 1).argmax(1),
    lambda xp, x, i: x.repeat(i, 1),
    lambda xp, x, i: xp.add.reduceat(x, i, 1),
    lambda xp, x, i: xp.where(x > 1, x, 0) @ x.T,
    lambda xp, x, i: xp.pad(xp.flip(x, 1), ((1, 0), (0, 2))),
    lambda xp, x, i: xp.argsort(-x, None),
    lambda xp, x, i: xp.linalg.svd(x)[1],
    lambda xp, x, i: xp.lib.stride_tricks.as_strided(x, (4, 3), (4, 4)),
    lambda xp, x, i: (xp.add.at(x, i, x[:1] + 1), x)[1],
]
REFUSED = [
    (TypeError, np.asarray),
    (TypeError, lambda x: x + HOST),
    (TypeError, lambda x: HOST + x),
    (TypeError, lambda x: x * np.array(2.0)),
    (TypeError, lambda x: x + [1, 2, 3]),  # noqa: RUF005
    (TypeError, lambda x: cupy.concatenate([x, HOST])),
    (TypeError, lambda x: cupy.sum(HOST)),
    (ValueError, lambda x: x.__setitem__(..., HOST)),
    (ValueError, lambda x: cupy.copyto(x, HOST)),
    (TypeError, lambda x: x.set(HOST.astype("f8"))),
    (RuntimeError, lambda x: x[:, ::2].set(HOST[:, ::2])),
    (TypeError, lambda x: x.repeat(INDEX, 1)),
    (NotImplementedError, lambda x: cupy.maximum.reduceat(x, [0])),
    (AttributeError, lambda x: x.flags.writeable),
    (ValueError, lambda x: cupy.ndarray(7, "f4", x.data, (4,))),
    (cupy.standin.Misuse, lambda x: cupy.ndarray(1, "f4", x.data + 2)),
    (cupy.standin.Misuse, lambda x: cupy.lib.stride_tricks.as_strided(x, (7,), (4,))),
]


@pytest.mark.parametrize("compute", AS_NUMPY)
def test_results_are_numpys(compute):
    found = compute(cupy, cupy.array(HOST), cupy.array(INDEX))
    np.testing.assert_array_equal(found.get(), compute(np, HOST.copy(), INDEX), strict=True)


@pytest.mark.parametrize(("kind", "call"), REFUSED)
def test_refusals(kind, call):
    with pytest.raises(kind):
        call(cupy.array(HOST))


def test_where_cupy_differs_from_numpy():
    assert np.isnan(cupy.empty(3).get()).all()
    assert cupy.arange(3)[cupy.array([4])].tolist() == [1]
    assert cupy.add.reduceat(cupy.array([1e8, 1], "f4"), [0, 1]).tolist() == [1e8, 0]
    assert (cupy.ones(2, bfloat16) * 0.5).dtype == bfloat16


def test_an_array_belongs_to_its_device():
    x = cupy.ones(2)
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="resides"):
        x + 1


def test_a_pool_reuses_blocks():
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        ptr = cupy.empty(1000, "u1").data.ptr
        held = cupy.empty(1000, "u1")
        assert held.data.ptr == ptr and pool.used_bytes() == 1024
