"""What a capture may meet, and how long graphs, events and memory live."""

import gc
import weakref

import cupy
import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import dpt
from dpt.backends.cuda import products, traffic, transfers
from dpt.backends.cuda.graph import Graph, in_graphs
from dpt.backends.cuda.kernels import Queued
from dpt.tensor.mode import current_device
from dpt.tensor.storage import Storage
from tests.cuda.step_cases import counted

pytestmark = pytest.mark.usefixtures("gpu")

POOL = cupy.get_default_memory_pool()


def doubling(array):
    def through_a_temporary():
        array[...] = array + array

    return Queued(through_a_temporary)


def test_a_full_card_does_not_take_a_graphs_temporaries():
    def ask_for_too_much():  # at which a pool frees all that it thinks unused
        with pytest.raises(MemoryError):
            cupy.empty(2 * cupy.cuda.Device().mem_info[1], "uint8")

    array = cupy.ones(1000)
    graph = Graph([doubling(array), Queued(ask_for_too_much)])
    for _ in range(3):
        graph()
    assert_array_equal(array.get(), 8)


def test_graphs_share_temporaries_and_the_last_one_frees_them():
    array = cupy.ones(2**17)
    gc.collect()
    before, addresses = POOL.used_bytes(), []
    note = Queued(lambda: addresses.append((array + 1).data.ptr))
    graphs = [Graph([note, doubling(array)]) for _ in range(3)]
    for number in range(3):
        graphs[number]()
    assert len(set(addresses)) == 1
    assert POOL.used_bytes() - before == array.nbytes
    del graphs[:2]
    graphs[0]()
    assert_array_equal(array.get(), 16)
    graphs.clear()
    assert POOL.used_bytes() == before


@pytest.mark.computes_nothing
def test_a_call_reuses_its_own_temporaries():
    def chain():
        total = array + 1
        for size in range(1, 30):
            total = total + cupy.ones(size * 1000)[:1]
        array[...] = total

    array = cupy.zeros(2**17)
    gc.collect()
    before, graph = POOL.used_bytes(), Graph([Queued(chain)])
    graph()
    graph()
    assert POOL.used_bytes() - before <= 4 * array.nbytes
    assert_array_equal(array.get(), 60)


@pytest.mark.computes_nothing
def test_work_on_another_stream_may_span_a_call_of_the_host():
    array, seen = cupy.ones(2), []
    start, wait = traffic._aside(lambda stream: array.data.memset_async(0, 8, stream))
    calls = [doubling(array), start, lambda: seen.append(array.get()), wait, doubling(array)]
    linked = list(in_graphs(calls))
    assert [getattr(x, "communicates", "host") for x in linked] == [True, "host", False]
    for call in linked * 2:
        call()
    assert_array_equal([*seen, array.get()], [[0, 2], [0, 8], [0, 16]])


@pytest.mark.computes_nothing
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", bfloat16])
def test_an_upload_keeps_the_sign_of_zero(dtype):
    device, zero = current_device(), np.array(-0.0, dtype)
    found = device.download(device.upload(zero))
    assert (found.shape, found.tobytes()) == ((), zero.tobytes())


def test_a_failed_capture_raises_its_cause_and_can_be_tried_again():
    array, failures = cupy.ones(3), [MemoryError("the cause")]
    start, wait = traffic._aside(lambda stream: array.data.memset_async(0, 8, stream))

    def fail_once():
        if failures:
            raise failures.pop()

    graph = Graph([start, Queued(fail_once), wait])
    with pytest.raises(MemoryError, match="the cause"):
        graph()
    graph()
    assert array.tolist() == [0, 1, 1]


def test_no_garbage_is_collected_during_a_capture():
    seen = []
    Graph([doubling(cupy.ones(1)), Queued(lambda: seen.append(gc.isenabled()))])()
    assert (seen, gc.isenabled()) == ([False], True)


def test_cublas_meets_each_product_before_the_capture(monkeypatch):
    in_capture, multiply = [], products._Cublas.multiply

    def noting(*arguments):
        in_capture.append(cupy.cuda.get_current_stream().is_capturing())
        multiply(*arguments)

    monkeypatch.setattr(products._Cublas, "multiply", noting)
    square = dpt.to_tensor(2 * np.eye(2, dtype="float32"))
    dpt.data_parallel(lambda x: square.set_value(x @ x))(square.numpy())
    assert in_capture == [False, True]
    assert_array_equal(square, 4 * np.eye(2))


def test_long_16_bit_products_add_up_in_float32():
    x = np.repeat(np.float16([[60, -60]]), 2**14, 1)  # either half's sum would overflow
    assert dpt.data_parallel(dpt.matmul)(x, np.ones_like(x).T).item() == 0


def test_an_inbox_in_a_cycle_waits_while_its_events_still_exist(monkeypatch):
    upload, alive = transfers.FeedUpload([cupy.empty(3)]), []
    upload([np.ones(3)])
    upload.cycle = upload
    gc.collect()
    memory = weakref.ref(upload._stages[0][0].memory)  # cleared once it counts as garbage
    monkeypatch.setattr(transfers._Pinned, "wait", lambda _: alive.append(memory() is not None))
    cupy.cuda.get_current_stream().synchronize()
    del upload
    gc.collect()
    assert alive == [True] * transfers.STEPS_AHEAD


@counted
def test_inputs_that_are_on_the_gpu_are_not_uploaded():
    double = dpt.data_parallel(lambda x: 2 * x)
    x = double(double(np.ones(4, "float32")))
    cupy.standin.counts.clear()
    assert double(x).tolist() == [8] * 4
    assert cupy.standin.counts["uploads"] == 0


def test_reading_state_takes_no_room_on_the_gpu():
    storage = Storage(np.ones(1000))
    buffer = storage.buffer(current_device())
    storage.changed()
    gc.collect()
    before, read = POOL.used_bytes(), storage.read()
    assert POOL.used_bytes() == before
    buffer.fill(2)
    assert_array_equal(read, 1)


def test_cudas_own_lack_of_memory_names_the_remedies():
    error = cupy.cuda.runtime.CUDARuntimeError(1)
    with pytest.raises(type(error)), current_device().working():
        raise error
    error.status = 2
    with pytest.raises(MemoryError, match="smaller batch"), current_device().working():
        raise error
