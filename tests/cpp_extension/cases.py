"""What must hold of custom ops in steps, at any number of workers. Also runs as a job."""

import numpy as np
import pytest

import dpt
from dpt.nn import functional as F
from dpt.tensor.dispatch import as_tensor
from tests.cpp_extension.declared import BUILT_IN, LANGUAGES

X = np.random.default_rng(1).normal(size=(5, 3))


def trainer(loss_of):
    w = dpt.create_parameter([3], "float64")
    w.set_value(np.array([1.0, -2.0, 0.5]))
    optimizer = dpt.optimizer.SGD(0.01, parameters=[w])

    def step(x):
        loss = loss_of(x, w)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return step, w


def by_rows(ops, x, w):
    y, total, top = ops.weigh(x * w, w, 0.5, [0.25])
    return ops.custom_add_vec(ops.relu2(y), [x, y]).mean() + total.sum() + top.sum()


def across_rows(ops, x, w):
    return ops.steps(x * w, 2).square().mean()


def by_tokens(ops, x, w):
    y, total, _ = ops.weigh(x, w)
    return F.sequence_pool(ops.relu2(y), "average").square().mean() + total.sum()


def agrees(ops, model, batches, **settings):
    """Trains as built-in ops do eagerly. Gives the step's explanation."""
    step, w = trainer(lambda x, w: model(ops, x, w))
    step = dpt.data_parallel(step, **settings)
    reference, expected = trainer(lambda x, w: model(BUILT_IN, x, w))
    for batch in batches:
        loss = reference(as_tensor(batch))
        np.testing.assert_allclose(step(batch), loss, rtol=1e-12)
        np.testing.assert_allclose(w, expected, rtol=1e-12)
    return step.explain()


def row_wise_ops_stay_sharded(ops, **settings):
    assert "all_gather" not in agrees(ops, by_rows, [X[:1], X, -X], **settings)


def other_ops_are_gathered(ops, **settings):
    assert "all_gather" in agrees(ops, across_rows, [X, -X], **settings)


def ragged_tokens(ops, **settings):
    batches = [[X[:2], X[:0], X[2:]], [X, X[:1], X[:3]]]
    assert "all_gather" not in agrees(ops, by_tokens, batches, **settings)
    agrees(ops, across_rows, batches, **settings)


def a_failure_in_one_shard_stops_the_step_everywhere(ops, **settings):
    step, w = trainer(lambda x, w: ops.picky(x + (w - w.detach())).sum())
    step = dpt.data_parallel(step, **settings)
    for rows, message in [
        ({4: 13}, r"^custom.picky: .*\{13\} is unlucky, señor"),
        ({0: 14, 4: 13}, r"\{14\} is unlucky"),
        ({3: 15}, "^custom.picky.grad: .*no way back"),
    ]:
        before, batch = w.numpy().copy(), X.copy()
        batch[list(rows), 0] = list(rows.values())
        with pytest.raises(ValueError, match=message):
            step(batch)
        np.testing.assert_array_equal(w, before)
        np.testing.assert_allclose(step(X), X.sum())
        np.testing.assert_allclose(w, before - 0.05)


CASES = [
    row_wise_ops_stay_sharded,
    other_ops_are_gathered,
    ragged_tokens,
    a_failure_in_one_shard_stops_the_step_everywhere,
]

if __name__ == "__main__":
    for language in LANGUAGES:
        for case in CASES:
            case(language())
            case(language(), trace=False)
    print("all hold")
