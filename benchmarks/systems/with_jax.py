"""JAX: one jitted step, with the batch sharded over as many host devices as it is given."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import LEARNING_RATE, MOMENTUM, WORKLOADS, serve

workload = WORKLOADS[sys.argv[1]]


def loss_of(layers: Any, x: Any, labels: Any) -> Any:
    for (weight, bias), relu in zip(layers, workload.relu_after, strict=True):
        x = x @ weight + bias
        x = jax.nn.relu(x) if relu else x
    return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).mean()


@functools.partial(jax.jit, donate_argnums=0)
def update(state: Any, images: Any, labels: Any) -> Any:
    layers, velocity = state
    loss, gradients = jax.value_and_grad(loss_of)(layers, images, labels)
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradients)
    layers = jax.tree.map(lambda p, v: p - LEARNING_RATE * v, layers, velocity)
    return (layers, velocity), loss


def step(images: Any, labels: Any) -> float:
    global state
    state, loss = update(state, images, labels)
    return float(loss)


def place(tree: Any, *axes: str) -> Any:
    if jax.device_count() == 1:
        return jax.device_put(tree)
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(*axes)))


state = place((workload.layers(), jax.tree.map(np.zeros_like, workload.layers())))
serve(step, place(workload.batches(), "batch"))
