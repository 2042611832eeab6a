"""Run by test_standin.py, with the stand-in on the path."""

import contextlib

import cupy
import numpy as np
import pytest
from cupy.cuda import Stream, runtime
from cupy.standin import Misuse, counts


@pytest.fixture
def main():
    with Stream(non_blocking=True) as stream:
        yield stream


@pytest.fixture
def side():
    return Stream(non_blocking=True)


@contextlib.contextmanager
def status(number):
    with pytest.raises(runtime.CUDARuntimeError) as caught:
        yield
    assert caught.value.status == number


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_gives_wrong_numbers(main, side, waits):
    x = cupy.ones(1)
    if waits:
        side.wait_event(main.record())
    with side:
        assert (x.item() == 1) == waits


def test_only_blocking_streams_wait_for_the_default_stream(side):
    x = cupy.ones(1)
    assert np.isnan(x.get(side)) and x.get(Stream()) == 1


@pytest.mark.parametrize("is_pinned", [True, False])
def test_only_pinned_memory_is_read_late(main, is_pinned):
    host = np.frombuffer(cupy.cuda.alloc_pinned_memory(8), "f8", 1) if is_pinned else np.empty(1)
    x, host[0], waits = cupy.empty(1), 1, counts["waits"]
    x.set(host)
    host[0] = 2
    assert counts["waits"] == waits
    assert x.item() == (2 if is_pinned else 1) and counts["waits"] == waits + 1


def test_freeing_what_another_stream_still_reads_gives_wrong_numbers(main, side):
    x = cupy.ones(1)
    main.synchronize()
    with side:
        y = x + 1
        del x
        assert np.isnan(y.item())


def test_polling_finishes_work_but_not_at_once(main):
    cupy.ones(1)
    event = main.record()
    assert [event.done, event.done] == [False, True]


def test_addresses_are_checked(main):
    x, host = cupy.empty(4, "u1"), np.empty(8, "u1")
    with status(1):
        runtime.memcpyAsync(x.data.ptr, host.ctypes.data, 5, runtime.memcpyHostToDevice, main.ptr)
    with status(1):
        runtime.memcpyAsync(x.data.ptr, host.ctypes.data, 4, runtime.memcpyDeviceToHost, main.ptr)
    with status(1):
        runtime.memsetAsync(host.ctypes.data, 0, 4, main.ptr)
    with status(400):
        runtime.memsetAsync(x.data.ptr, 0, 4, main.ptr & 0xFFFFFFFF | 1)
    with pytest.raises(Misuse, match="freed"):
        runtime.memsetAsync(cupy.empty(4).data.ptr, 0, 4, main.ptr)


def test_a_graph_replays_on_the_same_addresses_with_frozen_scalars(main):
    x, step = cupy.zeros(1), np.array(1.0)
    main.begin_capture()
    x += step[()]
    graph = main.end_capture()
    step[...] = 5
    assert x.item() == 0
    graph.launch()
    graph.launch()
    assert x.item() == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x @ x,
        lambda x: cupy.linalg.svd(x),
        lambda x: x.get(),
        lambda x: bool(x[0, 0]),
        lambda x: x[x > 0],
        lambda x: x[[0]],
        lambda x: cupy.sort(x),
        lambda x: cupy.asarray(np.ones(2)),
        lambda x: cupy.cuda.get_current_stream().synchronize(),
        lambda x: cupy.cuda.get_current_stream().record().synchronize(),
        lambda x: cupy.cuda.Device().synchronize(),
    ],
)
def test_what_a_capture_refuses(main, call):
    x = cupy.ones((2, 2))
    main.begin_capture()
    with pytest.raises(RuntimeError, match=r"[Cc]aptur"):
        call(x)
    with contextlib.suppress(runtime.CUDARuntimeError):
        main.end_capture()


def test_streams_join_a_capture_by_the_rules(main, side):
    with pytest.raises(RuntimeError, match="default"):
        Stream.null.begin_capture()
    x, outside = cupy.zeros(1), side.record()
    main.begin_capture()
    with status(905):
        main.wait_event(outside)
    with status(901):
        main.end_capture()
    main.begin_capture()
    side.wait_event(main.record())
    with side:
        x += 1
    with status(904):
        main.end_capture()


def test_a_race_inside_a_graph_shows_within_two_replays(main, side):
    x, y = cupy.zeros(1), cupy.zeros(1)
    main.begin_capture()
    side.wait_event(main.record())
    x += 1
    with side:
        y[...] = x
    main.wait_event(side.record())
    graph = main.end_capture()
    assert {(graph.launch(), (x - y).item())[1] for _ in range(2)} == {0, 1}


def test_a_graphs_temporaries_need_a_pool_that_outlives_it(main):
    def capture():
        main.begin_capture()
        x[...] = x * 2 + 1
        return main.end_capture()

    x, pool = cupy.ones(1), cupy.cuda.MemoryPool()
    with pytest.raises(Misuse, match="freed"):
        capture().launch()
    with cupy.cuda.using_allocator(pool.malloc):
        graph = capture()
    graph.launch()
    assert x.item() == 3
    del pool
    with pytest.raises(Misuse, match="freed"):
        graph.launch()
