"""Mappings and dataclasses as batches. Every rank of a job runs the cases in turn."""

import argparse
import collections
import contextlib
import dataclasses
import io
import types
import warnings
from collections.abc import Mapping

import numpy as np

import dpt
from collectives import cores
from dpt import distributed, nn, static
from dpt.io import DataLoader

RANK, SIZE = distributed.get_rank(), distributed.get_world_size()
WORKERS = SIZE if SIZE > 1 else cores.cpu_num() or 1
X, Y = np.arange(12, dtype=np.float32).reshape(6, 2), np.arange(6)
TRACINGS = (True, False) if WORKERS == SIZE else (True,)
CASES = []


def case(function):
    CASES.append(function)
    return function


class Encoding(collections.UserDict):
    """Built like a tokenizer's result."""

    def __init__(self, **data):
        super().__init__(data)
        self._encodings, self._n_sequences = [object()], 1

    def __getattr__(self, name):
        try:
            return self.data[name]
        except KeyError:
            raise AttributeError(name) from None


class Attributes(dict):
    def __init__(self, **data):
        super().__init__(data)
        self.__dict__ = self


class ReadOnly(Mapping):
    __slots__ = ("_data",)

    def __init__(self, **data):
        self._data = data

    def __getitem__(self, key):
        return self._data[key]

    def __iter__(self):
        return iter(self._data)

    def __len__(self):
        return len(self._data)


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Slotted:
    x: object
    y: object
    note: object


@dataclasses.dataclass
class Checked:
    x: object
    y: object
    note: object

    def __post_init__(self):
        assert not isinstance(self.x, dpt.Tensor)


KINDS = [
    *(collections.UserDict, Encoding, Attributes, ReadOnly, Frozen, Slotted, Checked),
    types.SimpleNamespace,
    lambda **data: collections.defaultdict(lambda: None, data),
    lambda **data: types.MappingProxyType(data),
    lambda **data: collections.ChainMap(data),
]


def field(record, name):
    return record[name] if isinstance(record, Mapping) else getattr(record, name)


def splits(step):
    with contextlib.redirect_stdout(io.StringIO()):
        return step.explain().count("rows dealt")


@contextlib.contextmanager
def warnings_given():
    messages = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    messages += [str(warning.message) for warning in caught]


def summing(trace=True):
    """A step, and the type that its body saw at each run."""
    seen = []

    @dpt.data_parallel(trace=trace)
    def step(batch):
        seen.append(type(batch))
        return field(batch, "x").sum(1) + field(batch, "y")

    return step, seen


@case
def every_kind_of_record_is_traced_once_and_split():
    for kind in KINDS:
        for trace in TRACINGS:
            step, seen = summing(trace)
            for shift, note in enumerate((list("abcdef"), list("ghijkl"), list("mnopqr"))):
                batch = kind(x=(x := X + shift), y=Y, note=note)
                assert step(batch).tolist() == (x.sum(1) + Y).tolist()
                assert field(batch, "x") is x and field(batch, "note") is note
            assert seen == [type(batch)] * (1 if trace else 3), kind
            assert splits(step) == (2 if WORKERS > 1 else 0)


@case
def every_kind_may_be_a_sample_or_what_collate_fn_returns():
    for kind in KINDS:
        samples = [kind(x=x, y=y, note=f"row {y}") for x, y in zip(X, Y, strict=True)]

        def collate(rows, kind=kind):
            return kind(x=X[rows], y=Y[rows], note=tuple(map(str, rows)))

        for loader in (
            DataLoader(samples, batch_size=3),
            DataLoader(
                [kind(x=x, y=y, note=None) for x, y in zip(X, Y, strict=True)], batch_size=3
            ),
            DataLoader(range(6), batch_size=3, collate_fn=collate),
        ):
            step, seen = summing()
            assert np.concatenate([step(b) for b in loader]).tolist() == (X.sum(1) + Y).tolist()
            assert seen == [type(samples[0])], kind
            assert splits(step) == (2 if WORKERS > 1 else 0)
            assert isinstance(field(next(iter(loader)), "x"), dpt.Tensor)
        assert field(next(iter(DataLoader(samples, batch_size=2))), "note") == ["row 0", "row 1"]


@case
def a_batch_has_the_private_attributes_of_its_first_sample():
    samples = [Encoding(x=x) for x in X]
    for weight, sample in enumerate(samples):
        sample.weight = weight
    _, batch = DataLoader(samples, batch_size=3)
    assert batch._encodings is samples[3]._encodings and batch.weight.tolist() == [3, 4, 5]


@case
def records_nest_and_come_back():
    traces = []

    @dpt.data_parallel
    def step(pair):
        traces.append(1)
        return Encoding(x=pair[0].x.x * pair[0].x.scale + pair[0].y["y"].unsqueeze(1), y=None)

    for scale in (1.0, 2.0):
        inner = Encoding(x=X)
        inner.scale = scale
        result = step([Slotted(x=inner, y=ReadOnly(y=Y), note="train")])
        assert type(result) is Encoding and result.x.tolist() == (X * scale + Y[:, None]).tolist()
    assert len(traces) == 1


@case
def an_npz_file_is_a_batch():
    np.savez(file := io.BytesIO(), x=X, y=Y)
    step, seen = summing()
    for _ in range(2):
        file.seek(0)
        assert step(np.load(file)).tolist() == (X.sum(1) + Y).tolist()
    assert len(seen) == 1


@case
def a_record_is_a_programs_feed():
    dpt.enable_static()
    with static.program_guard(main := static.Program(), static.Program()):
        total = static.data("x", [-1, 2], "float32").sum(1) + static.data("y", [-1], "float32")
    dpt.disable_static()
    compiled, executor = static.CompiledProgram(main), static.Executor()
    feeds = [kind(x=X, y=Y, note=None) for kind in KINDS]
    feeds.append(types.SimpleNamespace(inputs=Encoding(x=X), y=Y, names=["a"]))
    samples = [Slotted(x=x, y=y, note="") for x, y in zip(X, Y, strict=True)]
    feeds += [
        *DataLoader(samples, batch_size=6),
        dpt.io.DataFeeder("xy", program=main).feed(samples),
    ]
    for feed in feeds:
        for program in (main, compiled):
            assert executor.run(program, feed, [total])[0].tolist() == (X.sum(1) + Y).tolist()
    assert splits(compiled) == (2 if WORKERS > 1 else 0)


@case
def a_step_that_splits_nothing_warns_once_for_the_job():
    class Plain:
        def __init__(self):
            self.x = X

    layer = nn.Linear(2, 1)
    causes = {
        "A Plain is not a mapping or a dataclass": Plain(),
        "it holds state": types.SimpleNamespace(x=X, layer=layer),
        "float32[6, 2] at": argparse.Namespace(x=X.tolist()),
    }
    for trace in TRACINGS:
        for cause, batch in causes.items():
            step = dpt.data_parallel(lambda batch: layer(dpt.to_tensor(batch.x)), trace=trace)
            with warnings_given() as messages:
                step(batch), step(batch)
            assert [cause in x for x in messages] == [True] * (WORKERS > 1 and RANK == 0), messages

    dpt.enable_static()
    with static.program_guard(main := static.Program(), static.Program()):
        noise = dpt.rand([6, 2])
    dpt.disable_static()
    compiled = static.CompiledProgram(main)
    with warnings_given() as messages:
        for _ in range(2):
            static.Executor().run(compiled, fetch_list=[noise])
    assert ["No input of" in x for x in messages] == [True] * (WORKERS > 1 and RANK == 0)


@case
def a_step_that_needs_no_batch_does_not_warn():
    layer = nn.Sequential(nn.Linear(2, 3), nn.Dropout())
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = dpt.optimizer.AdamW(parameters=layer.parameters(), grad_clip=clip)
    weight = layer[0].weight
    average, mask = weight.detach(), np.ones((2, 3), np.float32)

    @dpt.data_parallel
    def update():
        optimizer.step()
        optimizer.clear_grad()

    with warnings_given() as messages:
        for rows in (6, 1):
            dpt.data_parallel(lambda x: layer(x).sum().backward())(X[:rows])
            update()
        dpt.data_parallel(lambda rate: average.set_value(average + rate * weight))(0.1)
        dpt.data_parallel(lambda: weight.set_value(weight * mask))()
        dpt.data_parallel(lambda: (weight * weight).sum())()
    assert not messages


if __name__ == "__main__":
    for function in CASES:
        function()
        distributed.barrier()
        if RANK == 0:
            print("passed", function.__name__, flush=True)
