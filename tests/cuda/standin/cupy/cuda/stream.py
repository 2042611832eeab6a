"""Streams, events, and the capture of their work into graphs."""

import itertools
import threading

from cupy import _cards, _work
from cupy._cards import CUDARuntimeError
from cupy.cuda.graph import Graph

_addresses = itertools.count(0x5EED00000000, 64)  # too wide for a C int, as real ones are


class _Thread(threading.local):
    def __init__(self):
        self.streams = [None]


_thread = _Thread()


def get_current_stream(device_id=-1):
    _cards.current()
    return _thread.streams[-1] or Stream.null


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device = _cards.current()
        self._task = self._capture = None
        self.ptr = next(_addresses)
        _work.events[self.ptr] = self

    def record(self, stream=None):
        queue = (stream or get_current_stream())._queue
        if self._device != (_cards.current() if queue.device is None else queue.device):
            raise CUDARuntimeError(400, "the event and the stream belong to different devices")
        self._task, self._capture = queue.add(), queue.capture

    def synchronize(self):
        if self._capture:
            raise self._capture.failure(907, "the event was last recorded in a capture")
        if self._task:
            self._task.wait()

    @property
    def done(self):
        if self._capture:  # CuPy hides the error, which spoils the capture all the same
            self._capture.is_valid = False
            return False
        return self._task is None or self._task.poll()


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        if ptds:
            raise NotImplementedError("The stand-in has no per-thread default stream.")
        self.ptr = 0 if null else next(_addresses)
        self.device_id = -1 if null else _cards.current()
        self.is_non_blocking = non_blocking
        self._queue = (
            _work.default if null else _work.Queue(self.ptr, self.device_id, not non_blocking)
        )

    def __eq__(self, other):
        return self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        _thread.streams.append(self._on_this_device())
        return self

    def __exit__(self, *args):
        _thread.streams.pop()

    def use(self):
        _thread.streams[-1] = self._on_this_device()
        return self

    def _on_this_device(self):
        if self.device_id not in (-1, _cards.current()):
            raise RuntimeError(f"This stream was not created on device {_cards.current()}")
        return self

    @property
    def done(self):
        if capture := self._queue.capture:
            capture.is_valid = False
            return False
        return self._queue.last.poll()

    def synchronize(self):
        self._queue.synchronize()

    def record(self, event=None):
        event = event or Event(False, True)
        event.record(self)
        return event

    def wait_event(self, event):
        queue, capture = self._queue, event._capture
        if capture and not capture.is_open:
            raise CUDARuntimeError(1, "the event was last recorded in a capture that has ended")
        if capture and queue is _work.default:
            raise capture.failure(906, "the default stream cannot join a capture")
        if capture and not queue.capture:
            capture.join(queue)
        if event._task and capture is not queue.capture:
            raise queue.capture.failure(902 if capture else 905, "the event is from outside")
        queue.add(after=[event._task])

    def begin_capture(self, mode=None):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        if self._queue.capture:
            raise CUDARuntimeError(401, "the stream is capturing already")
        _work.Capture(self._queue).join(self._queue)

    def end_capture(self):
        capture = self._queue.capture
        if not capture:
            raise CUDARuntimeError(401, "the stream is not capturing")
        if capture.origin is not self._queue:
            raise capture.failure(903, "the capture began in another stream")
        capture.is_open = False
        for queue in capture.queues:
            queue.capture = None
        if not capture.is_valid:
            raise CUDARuntimeError(901, "an earlier error spoiled this capture")
        joined = {self._queue.captured}
        for task in reversed(capture.tasks):
            if task in joined:
                joined.update(task.after)
            elif task.work:
                raise CUDARuntimeError(904, "a stream has work that was not joined back")
        return Graph(capture)

    def is_capturing(self):
        capture = self._queue.capture
        if capture and not capture.is_valid:
            raise RuntimeError("the stream was capturing, but an error has invalidated it")
        return capture is not None


Stream.null = Stream(null=True)


def _current_queue():
    return get_current_stream()._queue
