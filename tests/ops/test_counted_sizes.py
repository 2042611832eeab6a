"""Steps whose sizes depend on the data, and what scatters send between workers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.ops.checks import DataError
from dpt.static import InputSpec
from dpt.testing import check_output
from tests.inference.onnx_runs import exported

X = np.random.default_rng(0).normal(size=(5, 2, 3))
LABELS = [
    np.array(labels)
    for labels in (
        [[0, -1], [2, 1], [-1, -1], [1, -1], [0, 0]],
        [[-1, -1]] * 4 + [[-1, 2]],  # only the last worker has a row
        [[-1, -1]] * 5,
        [[1, 2]] * 5,
    )
]


def trainer():
    dpt.seed(0)
    dpt.set_default_dtype("float64")
    first, head, traces = nn.Linear(3, 4), nn.Linear(4, 3), []
    weights = [*first.parameters(), *head.parameters()]
    optimizer = dpt.optimizer.SGD(0.1, parameters=weights)

    def step(x, labels):
        traces.append(None)
        kept = F.dropout(first(x)[labels >= 0], 0.25)
        losses = F.cross_entropy(head(kept), labels[labels >= 0], reduction="none")
        loss = losses.mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss, kept, losses[losses > 1].numel()

    return step, weights, traces


def test_a_masked_loss_trains_alike_on_three_workers_with_one_trace(monkeypatch):
    step, weights, _ = trainer()
    expected = [x for labels in LABELS for x in step(*map(dpt.to_tensor, (X, labels)))] + weights
    monkeypatch.setenv("CPU_NUM", "3")
    step, weights, traces = trainer()
    step = dpt.data_parallel(step)
    found = [x for labels in LABELS for x in step(X, labels)] + weights
    for x, truth in zip(found, expected, strict=True):
        assert_allclose(x.numpy(), truth.numpy(), 1e-12, strict=True)
    assert all(x.isfinite().all() for x in weights)
    assert len(traces) == 1
    assert step.explain().count("all_gather") == 1  # for `kept`, which it returns


def test_scatters_within_rows_gather_nothing(monkeypatch):
    def step(x, index):
        x.stop_gradient = False
        results = [x.put_along_axis(index, x[:, :2], 1, how) for how in ("assign", "add", "mul")]
        results += [x.index_sample(index), x.index_add([2, 2], 1, x[:, 1:])]
        results.append(dpt.scatter_nd(index[:, :1], x, [3, 3]))
        loss = dpt.add_n([y.sin().sum() for y in results])
        return loss, dpt.grad(loss, x)[0].square().sum()

    monkeypatch.setenv("CPU_NUM", "3")
    arrays, compiled = (X[:, 0], abs(LABELS[0])), dpt.data_parallel(step)
    assert_allclose(compiled(*arrays), step(*map(dpt.to_tensor, arrays)), 1e-12)
    assert "gather" not in compiled.explain()


def after_selection(x, ids):
    x, ids = x[ids > 0], ids[ids > 0]
    written = dpt.ones([3, 3], x.dtype)
    written[ids] = x
    return [
        *(x, x.sum(0), x.prod(0), dpt.nonzero(x > 0), written, dpt.bincount(ids)),
        *dpt.unique(ids, True, True, True),
        dpt.geometric.segment_max(x, ids),
        dpt.scatter(written, ids, x),
        dpt.searchsorted(dpt.sort(ids), dpt.arange(3)),
    ]


@pytest.mark.parametrize("ids", [[0, 0, 0, 0, 0], [2, 0, 1, 2, 0]])
def test_a_selection_may_be_empty(ids, tmp_path):
    arrays = [X[:, 0], np.array(ids)]
    check_output(after_selection, arrays, dtypes=[None], modes=["sharded"], places="cpu")
    layer, spec = nn.Layer(), [InputSpec([None, 3], "float64"), InputSpec([None], "int64")]
    layer.forward = after_selection
    dpt.jit.save(layer, tmp_path / "saved", spec)
    predictor = dpt.inference.create_predictor(dpt.inference.Config(str(tmp_path / "saved")))
    expected = after_selection(*map(dpt.to_tensor, arrays))
    for run in (exported(after_selection, spec, tmp_path / "onnx"), predictor.run):
        for found, truth in zip(run(arrays), expected, strict=True):
            assert_allclose(np.asarray(found), truth.numpy(), 1e-12, strict=True)


def test_a_model_may_use_only_the_size(tmp_path):
    run = exported(lambda x: dpt.ones(dpt.shape(x[x > 0])), [X], tmp_path / "model")
    assert_array_equal(run([X])[0], np.ones((X > 0).sum()))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, ids: x.scatter(ids - 1, x), "Index -1 is outside"),
        (lambda x, ids: x.put_along_axis(ids[:, None], 1, 1), "Index 3 is outside"),
        (lambda x, ids: dpt.geometric.segment_sum(x, ids - 1), "one is -1"),
        (lambda x, ids: x[ids > 0] + x[ids > 2], "do not broadcast"),
        (lambda x, ids: x[ids > 9].max(), "no elements"),
        (lambda x, ids: x[ids > 9][0], "outside axis 0"),
    ],
)
def test_bad_data_names_the_line_and_changes_no_state(function, message, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    calls = dpt.zeros([1])

    @dpt.data_parallel
    def step(x, ids):
        calls.add_(1)
        return function(x, ids)

    with pytest.raises(DataError, match=message) as caught:
        step(X[:, 0], np.arange(5))
    told = " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert f"{__file__}:{function.__code__.co_firstlineno}" in told
    assert calls.item() == 0


@pytest.mark.parametrize(
    "test", [lambda n: n == 0, lambda n: n > 0, bool, lambda n: n // 2 != 0.0, lambda n: 1 - n]
)
def test_python_cannot_test_a_counted_size(test):
    with pytest.raises(TypeError, match="depends on the data"):
        dpt.data_parallel(lambda x: x if test(x[x > 0].shape[0]) else -x)(X)


def test_a_product_at_a_repeated_index_has_a_gradient_at_zeros():
    values = dpt.to_tensor([[0.0, 3, 2, 0, 0, 5]], stop_gradient=False)
    result = dpt.full([1, 2], 7.0).put_along_axis([[0, 0, 0, 1, 1, 1]], values, 1, "mul")
    assert dpt.grad(result, values)[0].tolist() == [[42, 0, 0, 0, 0, 0]]


def test_a_counted_size_is_returned_as_a_number(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    step = dpt.data_parallel(lambda x, y: {"shape": x[y >= 0].shape, "n": x[y >= 0].shape[0] + 1})
    for labels in LABELS:
        count = int((labels >= 0).sum())
        assert step(X, labels) == {"shape": [count, 3], "n": count + 1}
