"""Data sets and a transform, for tests in one process and in jobs."""

import numpy as np

import dpt


class Computed(dpt.io.Dataset):
    def __init__(self, compute, length=20):
        self.compute, self.length = compute, length

    def __getitem__(self, index):
        return self.compute(index)

    def __len__(self):
        return self.length


class Numbers(dpt.io.IterableDataset):
    def __init__(self, numbers):
        self.numbers, self.read = numbers, []

    def __iter__(self):
        for number in self.numbers:
            self.read.append(number)
            yield number


class Seekable(Numbers):
    place = 0

    def __iter__(self):
        while self.place < len(self.numbers):
            self.place += 1
            self.read.append(self.numbers[self.place - 1])
            yield self.read[-1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def set_state_dict(self, state):
        self.place = state["place"]


def noisy(number, rng):
    """The number is still there, before the point."""
    return np.float64(number + rng.random())


def listed(batches):
    return [batch.tolist() for batch in batches]
