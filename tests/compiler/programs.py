"""Builds programs and takes them through the compiler's passes."""

import numpy as np

import dpt
from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.pipeline import Loops, Target, passes
from dpt.static.request import Request


def whole_program(build, **feeds):
    """`build` gets a variable for each feed, with a free batch size, and returns the fetches."""
    dpt.enable_static()
    variables = {n: dpt.static.data(n, [-1, *x.shape[1:]], x.dtype) for n, x in feeds.items()}
    fetches = build(**variables)
    return Request(dpt.static.default_main_program()._recorder, feeds, fetches).program()


def stages(program, shards, shard=0, bucket_bytes=2**30, sums_on_read=False):
    return dict(
        passes(
            program,
            {},
            Target(
                ShardAssignment(shards, range(shard, shard + 1)),
                bucket_bytes,
                Loops(updates_rows=True),
                sums_on_read,
            ),
        )
    )


def classifier(rows, penalty=0.0):
    def build(x, label):
        hidden = dpt.static.nn.fc(x, 16, activation="relu")
        loss = dpt.nn.functional.cross_entropy(dpt.static.nn.fc(hidden, 3), label)
        if penalty:
            weight = dpt.static.default_main_program().all_parameters()[0]
            loss = loss + penalty * (weight**2).sum()
        dpt.optimizer.Momentum(0.1, weight_decay=0.01).minimize(loss)
        return [loss]

    return whole_program(build, x=np.zeros((rows, 8), "float32"), label=np.zeros(rows, "int64"))


def named(program, name):
    return [operation for operation in program if operation.type == name]
