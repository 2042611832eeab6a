"""JAX: one jitted step, with the batch sharded over as many host devices as it is given."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import (
    EPSILON,
    LEARNING_RATE,
    MOMENTUM,
    WORKLOADS,
    BagOfWords,
    Convolutional,
    Transformer,
    serve,
)

workload = WORKLOADS[sys.argv[1]]


def cross_entropy(logits: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def dense_loss(layers: Any, x: Any, labels: Any) -> Any:
    for (weight, bias), relu in zip(layers, workload.relu_after, strict=True):
        x = x @ weight + bias
        x = jax.nn.relu(x) if relu else x
    return cross_entropy(x, labels)


def cnn_loss(weights: Any, x: Any, labels: Any) -> Any:
    """Channels go last, which is XLA's faster layout on processors."""
    filters, (hidden, last) = weights
    for weight, bias in filters:
        layouts = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=layouts)
        window = (1, 2, 2, 1)
        x = jax.lax.reduce_window(
            jax.nn.relu(x + bias), -np.inf, jax.lax.max, window, window, "VALID"
        )
    x = jax.nn.relu(x.transpose(0, 3, 1, 2).reshape(len(x), -1) @ hidden[0] + hidden[1])
    return cross_entropy(x @ last[0] + last[1], labels)


def gpt_loss(weights: Any, ids: Any, labels: Any) -> Any:
    (characters, places), layers, norms = weights
    layers, norms = iter(layers), iter(norms)

    def linear(x: Any) -> Any:
        weight, bias = next(layers)
        return x @ weight + bias

    def norm(x: Any) -> Any:
        scale, shift = next(norms)
        return jax.nn.standardize(x, epsilon=1e-5) * scale + shift

    x = characters[ids] + places
    for _ in range(workload.blocks):
        heads = linear(norm(x)).reshape(*ids.shape, 3, workload.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += linear(attended.reshape(x.shape))
        x += linear(jax.nn.gelu(linear(norm(x)), approximate=False))
    return cross_entropy(linear(norm(x)), labels)


def gpt_update(state: Any, ids: Any, labels: Any) -> Any:
    weights, (means, squares, count) = state
    loss, gradients = jax.value_and_grad(gpt_loss)(weights, ids, labels)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, gradients)
    count += 1

    def updated(weight: Any, mean: Any, square: Any) -> Any:
        change = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
        return weight - workload.learning_rate * (change + workload.weight_decay * weight)

    return (jax.tree.map(updated, weights, means, squares), (means, squares, count)), loss


def momentum_update(loss_of: Any, state: Any, images: Any, labels: Any) -> Any:
    layers, velocity = state
    loss, gradients = jax.value_and_grad(loss_of)(layers, images, labels)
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
elif isinstance(workload, Convolutional):
    batches = workload.batches(lambda images: place(images.transpose(0, 2, 3, 1), "batch"))
    filters = [(weight.transpose(2, 3, 1, 0), bias) for weight, bias in workload.filters()]
    update, initial = functools.partial(momentum_update, cnn_loss), (filters, workload.layers())
elif isinstance(workload, Transformer):
    batches = workload.batches(lambda ids: place(ids, "batch"))
    ones = np.ones(workload.width, np.float32)
    norms = [(ones.copy(), 0 * ones) for _ in range(2 * workload.blocks + 1)]
    update, initial = gpt_update, (workload.tables(), workload.layers(), norms)
else:
    batches = workload.batches(lambda images: place(images, "batch"))
    update, initial = functools.partial(momentum_update, dense_loss), workload.layers()
moments = jax.tree.map(np.zeros_like, initial)
if isinstance(workload, Transformer):
    moments = moments, jax.tree.map(np.zeros_like, initial), np.float32(0)
state = place((initial, moments))
placed = jax.tree.map(lambda array: array.sharding, state) if jax.device_count() > 1 else None
jitted = jax.jit(update, donate_argnums=0, out_shardings=(placed, None))
serve(step, [(x, place(labels, "batch")) for x, labels in batches])
