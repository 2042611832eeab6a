"""Trains through each normalization. paddle_norms.json holds `eager` with PaddlePaddle 2.6.2."""

import numpy as np

# The layer or function, and the shape of one sample.
CASES = {
    "batch": (lambda nn: nn.BatchNorm1D(3), [3]),
    "batch_3d": (lambda nn: nn.BatchNorm1D(2, 0.5, 0.25), [2, 3]),
    "batch_last": (lambda nn: nn.BatchNorm1D(3, data_format="NLC"), [2, 3]),
    "batch_bare": (lambda nn: nn.BatchNorm1D(3, weight_attr=False, bias_attr=False), [3]),
    "batch_frozen": (lambda nn: nn.BatchNorm1D(3, use_global_stats=True), [3]),
    "batch_always": (lambda nn: nn.BatchNorm1D(3, use_global_stats=False), [3]),
    "layer": (lambda nn: nn.LayerNorm(3), [2, 3]),
    "layer_2d": (lambda nn: nn.LayerNorm([2, 3], 5e-4, bias_attr=False), [2, 3]),
    "unit": (lambda nn: nn.functional.normalize, [2, 3]),
    "unit_rows": (lambda nn: lambda x: nn.functional.normalize(x, 3, 0), [3]),
}


def batches(case):
    shape = CASES[case][1]
    steps = [np.arange(rows * np.prod(shape)) + rows for rows in (5, 4, 1, 7)]
    return [np.sin(x**2).reshape(-1, *shape) for x in steps]


def build(fw, case):
    """The model, and a function that gives its output and a loss. Needs float64 as the default."""
    first = fw.nn.initializer.Assign(np.array([[1, 0.5, 0], [0, -1, 0.25], [0.5, 0, 1]]))
    model = fw.nn.Linear(3, 3, fw.ParamAttr(initializer=first))
    model.norm = CASES[case][0](fw.nn)

    def forward(x):
        y = model.norm(model(x))
        return y, ((y - x * x) ** 2).mean()

    return model, forward, fw.optimizer.SGD(0.5, parameters=model.parameters())


def state(model):
    return {key: x.numpy().tolist() for key, x in model.state_dict().items()}


def eager(fw, case, decorate=lambda step: step):
    model, forward, optimizer = build(fw, case)

    @decorate
    def step(x):
        forward(x)[1].backward()
        optimizer.step()
        optimizer.clear_grad()

    *training, test = map(fw.to_tensor, batches(case))
    for x in training:
        step(x)
    trained = state(model)
    model.eval()
    return {**trained, "output": decorate(forward)(test)[0].numpy().tolist()}
