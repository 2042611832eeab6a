"""A seeded state machine of signals, looks, saves, restores, training and restarts."""

import random
import signal

import numpy as np

import dpt
from dpt import nn
from dpt.checkpoint.background import wait_for_writes
from dpt.runtime.workers import signals

BATCHES = 3
ONES = np.ones((4, 1), np.float32)


class Counter:
    """A run whose weight counts its steps. `kind` says how it shows a Checkpointer that."""

    def __init__(self, folder, kind="optimizer", keep=2, decorate=lambda f: f):
        dpt.seed(1)
        self.model = nn.Linear(1, 1, weight_attr=nn.initializer.Constant(0), bias_attr=False)
        self.optimizer = dpt.optimizer.SGD(1, parameters=self.model.parameters())
        self.loader = dpt.io.DataLoader(list(range(BATCHES)), shuffle=True)
        self.progress = {"epoch": 0}
        parts = {
            "optimizer": {"model": self.model, "optimizer": self.optimizer},
            "model": {"model": self.model},
            "own part": {"counter": self},
        }[kind]
        self.checkpointer = dpt.Checkpointer(
            folder, keep, **parts, loader=self.loader, progress=self.progress
        )
        self.predict = decorate(self.model.forward)
        self._step = decorate(self._descend)
        self.save, self.restore = self.checkpointer.save, self.checkpointer.restore

    @property
    def steps(self):
        return int(self.model.weight)

    def state_dict(self):
        return {"weight": self.model.weight}

    def set_state_dict(self, state):
        self.model.set_state_dict(state)

    def _descend(self, x):
        self.optimizer.minimize(-self.model(x).mean())
        self.optimizer.clear_grad(set_to_zero=False)

    def step(self):
        self._step(ONES)

    def look(self):
        next(iter(self.loader), None)

    def validate(self):
        for _ in dpt.io.DataLoader([0, 1]):
            self.predict(ONES)

    def epoch(self, before=lambda: None, within=lambda: None):
        for _ in self.loader:
            before()
            self.step()
            within()
        before()
        within()
        self.progress["epoch"] += 1

    def train(self, epochs):
        for _ in range(epochs):
            self.epoch()
            self.save()
        return self


def steps_in(path):
    parts = dpt.load(path)["parts"]
    return int(parts.get("model", parts.get("counter"))["weight"])


def listed(folder):
    """All that it holds but the lock."""
    return sorted(x.name for x in folder.iterdir() if x.name != ".lock")


def on_disk(folder):
    return {x.name: steps_in(x) for x in sorted(folder.glob("checkpoint-*"))}


class Machine:
    """Does things in a random order, and knows what the folder must hold from what it has done."""

    def __init__(self, folder, seed, decorate=lambda f: f):
        self.decorate = decorate
        self.folder, self.random, self.log = folder, random.Random(seed), []
        self.kind = self.random.choice(["optimizer", "optimizer", "model", "own part"])
        self.keep = self.random.choice([1, 2])
        self.files, self.owners = {}, {}
        self.restart()

    def restart(self):
        signals.stop_listening()
        self.run = Counter(self.folder, self.kind, self.keep, self.decorate)
        self.line = object()  # the training that the state in memory comes from
        self.has_trained = self.is_resumed = self.is_periodic = False

    def sigterm(self):
        signal.raise_signal(signal.SIGTERM)

    def sigusr1(self):
        signal.raise_signal(signal.SIGUSR1)

    def look(self):
        self.run.look()

    def poll(self):
        self.run.predict(ONES)  # a step, in which workers hear of a signal
        self.run.checkpointer.save_if_signalled()

    def validate(self):
        self.run.validate()

    def save_every(self):
        how_often = self.random.choice([{"iterations": 1}, {"iterations": 2}, {"minutes": 1e-9}])
        self.run.checkpointer.save_every(**how_often)
        self.is_periodic = True

    def save(self):
        assert steps_in(self.run.save()) == self.run.steps

    def restore(self):
        if self.has_trained and not self.is_resumed and self.line not in self.owners.values():
            return  # it would go back to its own start, which has a test of its own
        assert self.run.restore() == bool(self.files)
        if self.files:
            assert self.run.steps == self.files[max(self.files)]
            self.line, self.is_resumed = self.owners[max(self.files)], True

    def train(self):
        if not (self.is_resumed or self.has_trained) and self.random.random() < 0.8:
            self.restore()

        def within():
            self.has_trained = True
            if self.random.random() < 0.25:
                self.do(self.random.choice(["sigterm", "sigusr1", "save", "look", "validate"]))

        self.run.epoch(self.check, within)

    def do(self, action):
        self.log.append(action)
        try:
            getattr(self, action)()
        finally:
            self.check()

    def check(self):
        if self.is_periodic:
            wait_for_writes()
            dpt.distributed.barrier()
        self._check()
        dpt.distributed.barrier()  # rank 0 must not change the folder while others read it

    def _check(self):
        if sorted(x.name for x in self.folder.glob("checkpoint-*")) == list(self.files):
            return
        before, self.files = self.files, on_disk(self.folder)
        newest = max(self.files)
        assert newest not in before and self.files[newest] == self.run.steps
        for name in before.keys() - self.files.keys():
            assert self.owners[name] is self.line and before[name] <= self.run.steps
        if before and self.run.steps < before[max(before)]:  # only a run that trains afresh may
            assert self.has_trained and self.line is not self.owners[max(before)]
        self.owners[newest] = self.line
        assert sum(self.owners[x] is self.line for x in self.files) <= self.keep

    def go(self, count):
        actions = ["sigterm", "sigusr1", "look", "poll", "save", "restore", "train", "restart"]
        actions += ["validate", "save_every"]
        for action in self.random.choices(actions, [1, 1, 2, 1, 2, 1, 2, 1, 1, 1], k=count):
            try:
                self.do(action)
            except SystemExit:
                self.do("restart")
            except AssertionError as error:
                error.add_note(f"{self.kind}, keep={self.keep}: {self.log}")
                raise
