"""Every collective on tensors, as each worker of a job of any size must find it."""

import numpy as np
import pytest

import dpt
from collectives import CollectiveError
from dpt import distributed as dist
from dpt.distributed import ReduceOp

RANK, SIZE = dist.get_rank(), dist.get_world_size()
LAST = SIZE - 1
ALL = np.arange(1, SIZE * 6 + 1).reshape(SIZE, 2, 3) * np.array([1, -1, 1])
TRUTH = {
    ReduceOp.SUM: np.sum,
    ReduceOp.MAX: np.max,
    ReduceOp.MIN: np.min,
    ReduceOp.PROD: np.prod,
    ReduceOp.AVG: np.mean,
}


def own(dtype="float32"):
    return dpt.to_tensor(ALL[RANK], dtype)


def reductions():
    for op, combine in TRUTH.items():
        x, y = own(), own("float64")
        before = x.detach()
        assert dist.all_reduce(x, op, sync_op=False).wait()
        dist.reduce(y, LAST, op)
        assert x.dtype == "float32" and x.tolist() == combine(ALL, 0).tolist()
        assert y.tolist() == (combine(ALL, 0) if RANK == LAST else ALL[RANK]).tolist()
        assert before.tolist() == ALL[RANK].tolist()
    count, array, large = dpt.to_tensor(1), ALL[RANK].copy(), dpt.full([1], 6e4, "float16")
    dist.all_reduce(count), dist.all_reduce(array), dist.all_reduce(large, ReduceOp.AVG)
    assert (count.item(), array.tolist(), large.item()) == (SIZE, ALL.sum(0).tolist(), 6e4)


def gradients_and_views():
    w = dpt.create_parameter([2, 3], "float32")
    (w * own()).sum().backward()
    dist.all_reduce(w.grad)
    dist.broadcast(w, 0)
    assert w.grad.tolist() == ALL.sum(0).tolist() and w.is_leaf and not w.stop_gradient
    x = own()
    dist.broadcast(x[1], src=LAST)
    assert x.tolist() == [ALL[RANK, 0].tolist(), ALL[LAST, 1].tolist()]


def gathers():
    kept = [dpt.zeros([2, 3], "int64") for _ in range(SIZE)]
    for parts in ([], list(kept), [dpt.zeros([2, 3], "int64")] * SIZE):
        dist.all_gather(parts, own("int64"))
        assert dpt.stack(parts).tolist() == ALL.tolist()
    assert dpt.stack(kept).tolist() == ALL.tolist()
    dist.all_gather(parts := [], dpt.to_tensor(RANK))
    assert [(x.shape, x.item()) for x in parts] == [([], rank) for rank in range(SIZE)]
    dist.all_gather_object(found := ["first"], {"rank": RANK})
    assert found == ["first", *({"rank": rank} for rank in range(SIZE))]
    dist.broadcast_object_list(items := [RANK, own()], LAST)
    assert (items[0], items[1].tolist()) == (LAST, ALL[LAST].tolist())


def steps_see_the_result_and_refuse_the_call():
    scale = dpt.ones([])
    total = dpt.data_parallel(lambda x: (x * scale).sum())
    total(np.ones(4, np.float32))
    dist.all_reduce(scale)
    assert total(np.ones(4, np.float32)).item() == 4 * SIZE
    for call in (dist.all_reduce, lambda x: dist.all_gather_object([], 1)):
        with pytest.raises(RuntimeError, match=r"collective_job.py:\d+: all_"):
            dpt.data_parallel(lambda x, call=call: call(x.sum()))(np.ones(4))


def bad_calls_change_nothing():
    x = own()
    for call in [
        lambda: dist.all_reduce(x, "sum"),
        lambda: dist.all_reduce(1.0),
        lambda: dist.all_reduce(own("int64"), ReduceOp.AVG),
        lambda: dist.broadcast(x, SIZE),
        lambda: dist.all_gather([x] * (SIZE + 1), x),
        lambda: dist.all_reduce(x, group=[0]),
    ]:
        with pytest.raises((TypeError, ValueError)):
            call()
    for call in [
        lambda: dist.all_reduce(x if RANK else dpt.ones([2])),
        lambda: dist.all_reduce(x, ReduceOp.AVG if RANK else ReduceOp.SUM),
        lambda: dist.broadcast(x, RANK),
        lambda: dist.all_gather([], dpt.ones([RANK + 1])),
        lambda: dist.all_reduce(x) if RANK else dist.all_gather_object([], 1),
        lambda: dist.all_reduce(x) if RANK else dist.barrier(),
    ][: 6 * (SIZE > 1)]:
        with pytest.raises(CollectiveError, match="same call"):
            call()
    assert x.tolist() == ALL[RANK].tolist()


def main():
    reductions()
    gradients_and_views()
    gathers()
    bad_calls_change_nothing()
    steps_see_the_result_and_refuse_the_call()


if __name__ == "__main__":
    main()
