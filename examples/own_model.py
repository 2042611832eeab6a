"""Data parallelism for a model in plain NumPy: only `collectives`, the launcher and an optimizer.

dpt-launch -n 2 examples/own_model.py

The same few lines serve CuPy arrays, and JAX's once they are passed through `np.array`.
"""

import numpy as np

import collectives
import dpt

comm = collectives.init()

# Every worker makes the same data and initial weights, and keeps its own rows.
random = np.random.default_rng(0)
inputs = random.normal(size=(1001, 8))
targets = inputs @ np.arange(8) + 3 + random.normal(0, 0.1, len(inputs))
x, y = (np.array_split(array, comm.size)[comm.rank] for array in (inputs, targets))

parameters = [dpt.to_tensor(np.zeros(shape), stop_gradient=False) for shape in (8, 1)]
optimizer = dpt.optimizer.Momentum(0.1, 0.5, parameters=parameters)


def loss_and_gradients(weight, bias):
    """Sums over this worker's rows. Means would be wrong when the shards differ in size."""
    errors = x @ weight + bias - y
    return [np.sum(errors**2, keepdims=True), 2 * errors @ x, 2 * np.sum(errors, keepdims=True)]


for _ in range(50):
    sums = loss_and_gradients(*map(np.asarray, parameters))
    comm.all_reduce(sums)
    loss, *gradients = (total / len(inputs) for total in sums)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()

if comm.rank == 0:
    print(f"loss {loss.item():.6f}, bias {parameters[1].item():.4f}")
