"""Trains one static program with a ReLU written in C++ and one with dpt's, and compares them.

CPU_NUM=2 python examples/custom_op/relu2_mnist.py
"""

import itertools
import sys
from pathlib import Path

import dpt
from dpt import static
from dpt.nn import functional as F

ops = dpt.cpp_extension.load("relu2", [Path(__file__).with_name("relu2.cc")])
dpt.enable_static()


def train(activation, steps=20):
    main, startup = static.Program(), static.Program()
    main.random_seed = startup.random_seed = 10
    with static.program_guard(main, startup), static.scope_guard(static.Scope()):
        image = static.data("image", [-1, 1, 28, 28])
        label = static.data("label", [-1, 1], "int64")
        hidden = activation(static.nn.fc(image, 128))
        loss = F.cross_entropy(static.nn.fc(hidden, 10), label)
        dpt.optimizer.Momentum(0.05, 0.9).minimize(loss)

        executor = static.Executor()
        executor.run(startup)
        compiled = static.CompiledProgram(main).with_data_parallel(loss_name=loss.name)
        feeder = dpt.io.DataFeeder([image, label])
        batches = itertools.islice(dpt.batch(dpt.dataset.mnist.train(), 32)(), steps)
        return [executor.run(compiled, feeder.feed(rows), [loss])[0].item() for rows in batches]


custom, built_in = train(ops.relu2), train(F.relu)
for step, (ours, theirs) in enumerate(zip(custom, built_in, strict=True), 1):
    print(f"step {step}: relu2 {ours!r}, relu {theirs!r}")
if custom != built_in:
    sys.exit("error: the losses differ")
