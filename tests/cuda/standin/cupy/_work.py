"""Queued work. None of it runs until something waits for it, and then only what must."""

import threading
import time
import weakref

from cupy import _cards
from cupy._cards import CUDARuntimeError
from cupy.standin import counts

lock = threading.RLock()
BLOCKED = object()
"""What work returns while it waits for another process. It is then tried again."""
_faults = []


class Task:
    def __init__(self, work, after):
        self.work, self.after = work, [task for task in after if task]
        self.done = self.was_polled = False

    def submit(self):
        """This task is to run, unlike one in a capture. A collective needs to know."""
        if hasattr(self.work, "on_submit"):
            self.work.on_submit(self)
        return self

    def advance(self):
        """Run this and all that it depends on. False if some of that is blocked."""
        with lock:
            path = [self]
            while path:
                task = path[-1]
                if earlier := next((t for t in task.after if not t.done), None):
                    path.append(earlier)
                    continue
                if not task.done and task._run() is BLOCKED:
                    return False
                task.done, task.work, task.after = True, None, []
                path.pop()
            return True

    def _run(self):
        try:
            return self.work and self.work()
        except Exception as fault:  # as in CUDA, whoever waits next gets it
            _faults.append(fault)

    def wait(self):
        counts["waits"] += 1
        while not self.advance() and not _faults:
            time.sleep(0.0005)
        if _faults:
            raise _faults.pop(0)

    def poll(self):
        """The first answer is no. To keep asking is to wait."""
        was_polled, self.was_polled = self.was_polled, True
        return self.done or ((was_polled or self.is_idle()) and self.advance())

    def is_idle(self):
        return self.done or (not self.work and all(task.done for task in self.after))


class Capture:
    def __init__(self, origin):
        self.origin, self.queues, self.tasks, self.uses = origin, [], [], set()
        self.is_valid = self.is_open = True

    def failure(self, status, reason):
        self.is_valid = False
        return CUDARuntimeError(status, reason)

    def join(self, queue):
        queue.capture, queue.captured = self, None
        self.queues.append(queue)


class Queue:
    """The work of one stream."""

    def __init__(self, ptr, device, is_blocking):
        self.ptr, self.device, self.is_blocking = ptr, device, is_blocking
        self.last = Task(None, [])
        self.last.done = True
        self.capture = self.captured = None
        queues[ptr] = self

    def launch(self, work, blocks=(), after=()):
        """`work` must hold no device array: queued work does not keep memory from its pool."""
        if self.device not in (None, _cards.current()):
            raise CUDARuntimeError(400, f"the stream belongs to device {self.device}")
        if self.capture:
            self.capture.uses.update((block, block.lease) for block in blocks)
        else:
            counts["launches"] += 1
        return self.add(work, after)

    def add(self, work=None, after=()):
        with lock:
            if capture := self.capture:
                if not capture.is_valid:
                    raise CUDARuntimeError(901, "an earlier error spoiled this capture")
                self.captured = Task(work, [*after, self.captured])
                capture.tasks.append(self.captured)
                return self.captured
            implied = self._implied()
            for queue in implied:
                if queue.capture:
                    raise queue.capture.failure(906, "the default stream would join a capture")
            self.last = Task(work, [*after, *(queue.last for queue in implied), self.last])
            return self.last.submit()

    def _implied(self):
        """The default stream and the blocking streams wait for each other."""
        if self is default:
            return [queue for queue in list(queues.values()) if queue.is_blocking]
        return [default] if self.is_blocking else []

    def outside_capture(self, what):
        if self.capture:
            raise self.capture.failure(900, f"{what} is not permitted while capturing")
        return self

    def synchronize(self):
        self.outside_capture("waiting for the stream").add().wait()


queues, events = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
default = Queue(0, None, is_blocking=False)


def queue_at(ptr):
    if not isinstance(ptr, int):
        raise TypeError(f"an integer is required, not {type(ptr).__name__}")
    if ptr not in queues:
        raise CUDARuntimeError(400, f"{ptr:#x} is not a stream, or no longer")
    return queues[ptr]


def synchronize_all():
    lasts = [queue.outside_capture("waiting for the device").last for queue in queues.values()]
    Task(None, lasts).wait()
