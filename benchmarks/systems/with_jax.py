"""JAX: one jitted step, with the batch sharded over as many host devices as it is given."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import EPSILON, LEARNING_RATE, MOMENTUM, WORKLOADS, BagOfWords, serve

workload = WORKLOADS[sys.argv[1]]


def cross_entropy(logits: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def dense_loss(layers: Any, x: Any, labels: Any) -> Any:
    for (weight, bias), relu in zip(layers, workload.relu_after, strict=True):
        x = x @ weight + bias
        x = jax.nn.relu(x) if relu else x
    return cross_entropy(x, labels)


def dense_update(state: Any, images: Any, labels: Any) -> Any:
    layers, velocity = state
    loss, gradients = jax.value_and_grad(dense_loss)(layers, images, labels)
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradients)
    layers = jax.tree.map(lambda p, v: p - LEARNING_RATE * v, layers, velocity)
    return (layers, velocity), loss


def bow_loss(weights: Any, slots: Any, labels: Any) -> Any:
    rows, layers = weights
    x = jax.vmap(lambda text: jnp.zeros(len(rows)).at[text].add(1, mode="drop"))(slots) @ rows
    for weight, bias in layers:
        x = jnp.tanh(x) @ weight + bias
    return cross_entropy(x, labels)


def adagrad_change(gradient: Any, moment: Any) -> Any:
    return -LEARNING_RATE * gradient / (jnp.sqrt(moment) + EPSILON)


def bow_update(most_rows: int, state: Any, ids: Any, labels: Any) -> Any:
    """JAX has no sparse gradients, so this picks out the rows in use, and trains those.

    Marking them avoids a sort, and pooling by a matrix of counts avoids a vector for each token.
    """
    (table, layers), (table_moment, moments) = state
    is_used = jnp.zeros(len(table), jnp.int32).at[ids].set(1, mode="drop")
    slot_of = jnp.where(is_used, is_used.cumsum() - 1, most_rows)
    slots = slot_of.at[ids].get(mode="fill", fill_value=most_rows)
    used = jnp.full(most_rows, len(table)).at[slots].set(ids, mode="drop")
    weights = table.at[used].get(mode="clip"), layers
    loss, (of_rows, of_layers) = jax.value_and_grad(bow_loss)(weights, slots, labels)
    table_moment = table_moment.at[used].add(of_rows**2, mode="drop")
    change = adagrad_change(of_rows, table_moment.at[used].get(mode="clip"))
    table = table.at[used].add(change, mode="drop")
    moments = jax.tree.map(lambda m, g: m + g * g, moments, of_layers)
    layers = jax.tree.map(lambda p, g, m: p + adagrad_change(g, m), layers, of_layers, moments)
    return ((table, layers), (table_moment, moments)), loss


def padded(texts: list[np.ndarray]) -> Any:
    """To one shape, so that nothing recompiles, with an id that is past the table's end."""
    ids = np.full((len(texts), workload.lengths[1]), workload.words, np.int32)
    for row, text in zip(ids, texts, strict=True):
        row[: len(text)] = text
    distinct_ids.append(len(np.unique(ids)))
    return place(ids, "batch")


def step(inputs: Any, labels: Any) -> float:
    global state
    state, loss = jitted(state, inputs, labels)
    return float(loss)


def place(tree: Any, *axes: str) -> Any:
    if jax.device_count() == 1:
        return jax.device_put(tree)
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(*axes)))


if isinstance(workload, BagOfWords):
    distinct_ids: list[int] = []
    batches = workload.batches(padded)
    update = functools.partial(bow_update, max(distinct_ids))
    initial = workload.table(), workload.layers()
else:
    batches = workload.batches(lambda images: place(images, "batch"))
    update, initial = dense_update, workload.layers()
state = place((initial, jax.tree.map(np.zeros_like, initial)))
placed = jax.tree.map(lambda array: array.sharding, state) if jax.device_count() > 1 else None
jitted = jax.jit(update, donate_argnums=0, out_shardings=(placed, None))
serve(step, [(x, place(labels, "batch")) for x, labels in batches])
