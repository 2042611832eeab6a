"""A small run with every kind of state, in the loop that the manual shows."""

import numpy as np

import dpt
from dpt import nn, static
from dpt.nn import functional as F

SAMPLES, BATCHES, EPOCHS = 23, 5, 4
REDUCE = static.BuildStrategy(reduce_strategy=static.BuildStrategy.ReduceStrategy.Reduce)


class Stop(Exception):
    pass


class Model(nn.Layer):
    def __init__(self, width=4):
        super().__init__()
        self.table = nn.Embedding(SAMPLES, width, sparse=True)
        self.norm, self.dropout = nn.BatchNorm1D(width), nn.Dropout(0.3)
        self.head = nn.Linear(width, 3)

    def forward(self, ids):
        return self.head(self.dropout(self.norm(self.table(ids))))


class Run:
    def __init__(self, folder, decorate=lambda f: f, seed=1, width=4, keep=3, **more):
        dpt.seed(seed)
        self.model = model = Model(width)
        self.schedule = dpt.optimizer.lr.ExponentialDecay(0.1, 0.9)
        self.optimizer = optimizer = dpt.optimizer.Adagrad(
            self.schedule, parameters=model.parameters()
        )
        ids = np.arange(SAMPLES)
        data = dpt.io.TensorDataset([ids, ids % 3])
        self.loader = dpt.io.DataLoader(data, batch_size=5, shuffle=True)
        self.progress = {"epoch": 0, "ids": [], "losses": []}

        def step(ids, labels):
            loss = F.cross_entropy(model(ids), labels)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        self.step = decorate(step)
        parts = {name: vars(self)[name] for name in ("model", "optimizer", "loader", "progress")}
        self.checkpointer = dpt.Checkpointer(folder, keep, **parts, **more)

    def train(self, at=lambda place: None):
        """`at` is told of each place where a script might save, and may raise Stop."""
        progress = self.progress
        try:
            for epoch in range(progress["epoch"], EPOCHS):
                for ids, labels in self.loader:
                    at(f"before step {len(progress['losses']) + 1}")
                    progress["losses"].append(float(self.step(ids, labels)))
                    progress["ids"] += ids.tolist()
                    self.schedule.step()
                    at(f"step {len(progress['losses'])}")
                at(f"validation {epoch}")
                progress["epoch"] = epoch + 1
                at(f"epoch {epoch}")
        except Stop:
            pass
        return self

    def save_at(self, wanted):
        def at(place):
            if place == wanted:
                self.checkpointer.save()
                raise Stop

        return self.train(at)

    def resume(self):
        assert self.checkpointer.restore()
        return self.train()

    def outcome(self):
        weights = {name: x.numpy().tobytes() for name, x in self.model.state_dict().items()}
        return {**weights, **self.progress}


class Validated(Run):
    """Its code after the loop changes the schedule, the dict and the random state."""

    def __init__(self, folder, decorate=lambda f: f, counts_first=False):
        super().__init__(folder, decorate)
        self.progress["scores"], self._counts_first = [], counts_first
        self._score = decorate(lambda ids: F.dropout(self.model(ids)).mean())

    def train(self, at=lambda place: None):
        def validate(place):
            at(place)
            if place.startswith("epoch" if self._counts_first else "validation"):
                self.schedule.step()
                batches = dpt.io.DataLoader(list(range(20)), batch_size=5, shuffle=True)
                for index, ids in enumerate(batches):
                    at(f"validation {place[-1]}, batch {index}")
                    self.progress["scores"].append(float(self._score(ids)))

        return super().train(validate)


def stop_at(wanted):
    def at(place):
        if place == wanted:
            raise Stop

    return at


def sharded(function):
    return dpt.data_parallel(function, build_strategy=REDUCE)


def static_losses(folder, first, last):
    """The program saves after its third step, and resumes unless `first` is 0."""
    main, startup = static.Program(), static.Program()
    main.random_seed = 5
    dpt.enable_static()
    with static.program_guard(main, startup), dpt.unique_name.guard():
        loss = static.nn.fc(F.dropout(static.data("x", [-1, 8])), 2).square().mean()
        schedule = dpt.optimizer.lr.ExponentialDecay(0.1, 0.9)
        adam = dpt.optimizer.Adam(schedule)
        adam.minimize(loss)
    executor, compiled, losses = static.Executor(), static.CompiledProgram(main, REDUCE), []
    with static.scope_guard(static.Scope()):
        executor.run(startup)
        checkpointer = dpt.Checkpointer(folder, program=main, optimizer=adam)
        assert checkpointer.restore() == bool(first)
        for index in range(first, last):
            losses += executor.run(compiled, {"x": np.ones((4, 8), "f4")}, [loss])
            schedule.step()
            if index == 2:
                checkpointer.save()
    dpt.disable_static()
    return losses
