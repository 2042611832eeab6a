"""Calls of Model whose results are recorded from Paddle 2.6. To record them again, with its Python:

python tests/hapi/cases.py
"""

import json
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("paddle_results.json")

_rng = np.random.RandomState(0)
X, Y = _rng.randn(22, 4).astype("float32"), _rng.randint(0, 3, (22, 1))
WEIGHT = _rng.randn(4, 3).astype("float32")
PLATEAU = [5, 4, 4, 4, 4, 4, 4, 3, 3.5, 2.95, 3, 3, 3, 3, 3]


def dataset(library):
    class Samples(library.io.Dataset):
        def __getitem__(self, index):
            return X[index], Y[index]

        def __len__(self):
            return len(X)

    return Samples()


def prepared(library, rate=0.1):
    network = library.nn.Linear(4, 3)
    network.weight.set_value(WEIGHT)
    model = library.Model(network)
    optimizer = library.optimizer.Momentum(rate, 0.9, parameters=model.parameters())
    model.prepare(optimizer, library.nn.CrossEntropyLoss(), library.metric.Accuracy((1, 2)))
    return model


def fitted(library, *callbacks, **options):
    """The weights, and the calls that a callback got, with each training batch's logs."""
    events, numbers = [], []

    def noting(name):
        def note(self, *arguments):
            events.append(" ".join([name, *map(str, arguments[:-1])]))
            if name == "on_train_batch_end":
                logs = arguments[-1]
                numbers.extend([*logs["loss"], logs["acc_top1"], logs["acc_top2"]])
                numbers.extend([logs["step"], logs["batch_size"]])

        return note

    base = library.callbacks.Callback
    notes = type("Notes", (base,), {x: noting(x) for x in dir(base) if x.startswith("on_")})()
    model, data = prepared(library, library.optimizer.lr.StepDecay(0.1, 1, 0.7)), dataset(library)
    model.fit(
        data, data, (8, 22), shuffle=False, verbose=0, callbacks=[notes, *callbacks], **options
    )
    (outputs,) = model.predict(data, 8, stack_outputs=True, verbose=0)
    logs = model.evaluate(data, 22, verbose=0)
    numbers += [*logs["loss"], logs["acc_top1"], logs["acc_top2"], *outputs[-2:].ravel().tolist()]
    return [", ".join(events), numbers]


def by_batch(library):
    model = prepared(library)
    model.train_batch([X[:5]], [Y[:5]], update=False)
    (trained,), ((top1, top2),) = model.train_batch([X[5:]], [Y[5:]])
    (loss,), ((first, _),) = model.eval_batch([X], [Y])
    (outputs,) = model.predict_batch([X[:1]])
    return ["", [float(trained), top1, top2, float(loss), first, *outputs[0].tolist()]]


def plateaus(library):
    model, numbers = prepared(library), []
    lowering = library.callbacks.ReduceLROnPlateau("loss", 0.5, 2, 0, "auto", 0.1, 2, 0.01)
    stopping = library.callbacks.EarlyStopping(patience=6, verbose=0, min_delta=0.1, baseline=6)
    stopping.save_best_model = False
    for callback in lowering, stopping:
        callback.set_model(model)
        callback.on_train_begin({})
    for loss in PLATEAU:
        lowering.on_eval_end({"loss": [loss]})
        stopping.on_eval_end({"loss": [loss]})
        numbers += [model._optimizer.get_lr(), int(model.stop_training)]
    return ["", numbers]


def counted(library):
    nn = library.nn
    network = nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.Flatten(), nn.Linear(8, 3))
    network[0].weight.stop_gradient = True
    counts = library.summary(network, (-1, 1, 4, 4))
    return [", ".join(counts), list(map(int, counts.values()))]


CASES = {
    "fit": lambda library: fitted(library, epochs=3, eval_freq=2),
    "by epoch": lambda library: fitted(
        library, library.callbacks.LRScheduler(False, True), epochs=2, drop_last=True
    ),
    "accumulated": lambda library: fitted(library, epochs=2, accumulate_grad_batches=2),
    "by batch": by_batch,
    "plateaus": plateaus,
    "summary": counted,
}

if __name__ == "__main__":
    import paddle

    lines = [f'"{name}": {json.dumps(case(paddle))}' for name, case in CASES.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
