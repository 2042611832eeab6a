"""Three small training programs. Each yields a loss, the weights and the step, once per batch.

`fw` is the framework: paddle_losses.json holds what they yield with PaddlePaddle 2.6.2 as `fw`
and the identity as `parallel`. Run as a script, this prints what each rank of a job saw.
"""

import contextlib
import hashlib
import io
import json

import numpy as np


def weights(fw, rng, *shape):
    values = rng.uniform(-0.5, 0.5, shape).astype("float32")
    return fw.ParamAttr(initializer=fw.nn.initializer.Assign(values))


def batches(rng, sizes, features, classes):
    for size in sizes:
        x = rng.normal(size=(size, *features)).astype("float32")
        yield x, rng.randint(classes, size=(size, 1)).astype("int64")


def static_run(fw, parallel, build, feeds):
    static = fw.static
    fw.enable_static()
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        loss = build()
    executor, step = static.Executor(), parallel(main)
    with static.scope_guard(static.Scope()):
        executor.run(startup)
        for x, y in feeds:
            (value,) = executor.run(step, {"x": x, "y": y}, [loss])
            found = [static.global_scope().find_var(p.name) for p in main.all_parameters()]
            yield float(value), [np.array(variable.get_tensor()) for variable in found], step
    fw.disable_static()


def softmax_momentum(fw, parallel):
    rng = np.random.RandomState(1)

    def build():
        x, y = fw.static.data("x", [-1, 3, 4]), fw.static.data("y", [-1, 1], "int64")
        hidden = fw.static.nn.fc(x, 9, weight_attr=weights(fw, rng, 12, 9), activation="relu")
        p = fw.static.nn.fc(hidden, 5, weight_attr=weights(fw, rng, 9, 5), activation="softmax")
        loss = fw.nn.functional.cross_entropy(p, y, reduction="none", use_softmax=False).mean()
        fw.optimizer.Momentum(0.1, 0.9).minimize(loss)
        return loss

    return static_run(fw, parallel, build, batches(rng, [8, 8, 1, 8, 7, 1, 7], (3, 4), 5))


def fixed_size_sgd(fw, parallel):
    rng = np.random.RandomState(2)

    def build():
        x, y = fw.static.data("x", [6, 6]), fw.static.data("y", [6, 1], "int64")
        hidden = fw.static.nn.fc(fw.tanh(x * x), 6, weight_attr=weights(fw, rng, 6, 6))
        scores = fw.static.nn.fc(hidden, 2, weight_attr=weights(fw, rng, 6, 2))
        loss = fw.nn.functional.cross_entropy(scores, y)
        fw.optimizer.SGD(0.2, weight_decay=0.01).minimize(loss)
        return loss

    return static_run(fw, parallel, build, batches(rng, [6] * 6, (6,), 2))


def decorated_adagrad(fw, parallel):
    rng, nn = np.random.RandomState(3), fw.nn
    model = nn.Sequential(
        nn.Linear(5, 8, weights(fw, rng, 5, 8)), nn.Tanh(), nn.Linear(8, 3, weights(fw, rng, 8, 3))
    )
    optimizer = fw.optimizer.Adagrad(0.1, parameters=model.parameters())

    @parallel
    def step(x, y):
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    for x, y in batches(rng, [10, 10, 3, 10, 3, 10], (5,), 3):
        loss = step(fw.to_tensor(x), fw.to_tensor(y))
        yield float(loss), [p.numpy() for p in model.parameters()], step


PROGRAMS = [softmax_momentum, fixed_size_sgd, decorated_adagrad]


def main():
    import collectives
    import dpt

    def parallel(step):
        if callable(step):
            return dpt.data_parallel(step)
        return dpt.static.CompiledProgram(step).with_data_parallel()

    seen = {}
    for program in PROGRAMS:
        record = seen[program.__name__] = {"losses": [], "weights": [], "explained": []}
        for loss, arrays, step in program(dpt, parallel):
            record["losses"].append(loss)
            record["weights"].append(hashlib.sha256(b"".join(map(bytes, arrays))).hexdigest())
            with contextlib.redirect_stdout(io.StringIO()):
                record["explained"].append(step.explain())
    ranks = collectives.init().all_gather_object(seen)
    if dpt.distributed.get_rank() == 0:
        print(json.dumps(ranks))


if __name__ == "__main__":
    main()
