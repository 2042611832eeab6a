"""Replays captured work, on the addresses and with the scalars that it had then."""

import cupy
from cupy import _work
from cupy.standin import Misuse, counts


class Graph:
    def __init__(self, capture):
        self._tasks, self._uses, self._direction = capture.tasks, capture.uses, -1

    def launch(self, stream=None):
        queue = (stream or cupy.cuda.get_current_stream())._queue.outside_capture("a graph launch")
        for block, lease in self._uses:
            if block.lease != lease:
                raise Misuse(f"The graph uses {block.size} bytes that have been freed since.")
        counts["graph_launches"] += 1
        self._direction *= -1  # branches take turns to go first, so that a race shows either way
        with _work.lock:
            start, copies = queue.add(), {}
            for task in self._tasks:
                after = [copies[earlier] for earlier in task.after[:: self._direction]]
                copies[task] = _work.Task(task.work, after or [start]).submit()
            queue.add(after=list(copies.values())[::-1])

    def upload(self, stream=None):
        (stream or cupy.cuda.get_current_stream())._queue.outside_capture("a graph upload")
