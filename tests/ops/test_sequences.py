import numpy as np
import pytest

import dpt
from dpt import static
from dpt.nn import functional as F

SAMPLES = [
    np.array([[1.0, 5], [3, 5], [2, -1]]),
    np.array([]),
    np.array([[-4.0, -2]]),
    np.array([]),
]
POOLS = {
    "sum": lambda x: x.sum(0),
    "average": lambda x: x.mean(0),
    "sqrt": lambda x: x.sum(0) / np.sqrt(len(x)),
    "max": lambda x: x.max(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
}
TABLE = np.arange(12.0).reshape(6, 2)


@pytest.fixture(params=["eager", "1", "3"])
def decorate(request, monkeypatch):
    if request.param == "eager":
        return lambda function: function
    monkeypatch.setenv("CPU_NUM", request.param)
    return dpt.data_parallel


@pytest.mark.parametrize("kind", POOLS)
def test_pooling_matches_numpy(kind, decorate):
    pool = decorate(lambda x: F.sequence_pool(x, kind, pad_value=7.0))
    expected = [POOLS[kind](x) if len(x) else [7, 7] for x in SAMPLES]
    np.testing.assert_allclose(pool(SAMPLES), expected)
    np.testing.assert_array_equal(pool([np.empty((0, 2))] * 4), np.full((4, 2), 7))


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_match_finite_differences(kind, sparse, decorate):
    ids = [np.array([1, 4, 1]), np.array([], int), np.array([5, 0])]
    start, factors = np.sin(TABLE), np.array([[1.0, 2], [3, 4], [5, 6]])

    def loss(table):
        return sum(POOLS[kind](table[x]) @ f for x, f in zip(ids, factors, strict=True) if len(x))

    nudges = np.eye(12).reshape(12, 6, 2) * 1e-6
    expected = [(loss(start + nudge) - loss(start - nudge)) / 2e-6 for nudge in nudges]
    table = dpt.to_tensor(start, stop_gradient=False)

    @decorate
    def step(ids):
        (F.sequence_pool(F.embedding(ids, table, sparse=sparse), kind) * factors).sum().backward()

    step(ids)
    step(ids)
    np.testing.assert_allclose(table.grad.numpy().ravel() / 2, expected, atol=1e-7)


def test_a_mean_over_tokens_counts_all_workers_tokens(decorate):
    @decorate
    def step(x):
        doubled = dpt.scale(x, 2.0)
        return dpt.mean(x), doubled, (doubled * dpt.rand(doubled.dims, "float64")).sum() / 2

    mean, doubled, noisy = step(SAMPLES)
    tokens = np.concatenate(SAMPLES[::2])
    assert float(mean) == pytest.approx(tokens.mean())
    np.testing.assert_array_equal(doubled, tokens * 2)
    dpt.seed(0)
    assert float(noisy) == pytest.approx((tokens * dpt.rand([4, 2], "float64").numpy()).sum())


def test_lengths_never_retrace_and_nothing_is_gathered(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    table, traces = dpt.to_tensor(TABLE), []

    @dpt.data_parallel
    def step(ids):
        traces.append(1)
        return F.sequence_pool(F.embedding(ids, table), "sum").sum()

    for length in range(30):
        ids = [np.arange(length) % 6, np.array([2]), np.array([3] * (length // 2), int)]
        assert float(step(ids)) == TABLE[np.concatenate(ids)].sum()
    assert len(traces) == 1
    assert "gather" not in step.explain()


def test_padding_has_no_vector_and_no_gradient():
    table = dpt.to_tensor(TABLE, stop_gradient=False)
    vectors = F.embedding(np.array([5, 1]), table, padding_idx=-1)
    vectors.sum().backward()
    assert vectors.tolist() == [[0, 0], [2, 3]]
    assert table.grad.numpy()[:, 0].tolist() == [0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize(
    ("words", "labels", "message"),
    [
        ([[1], [], [2, 6]], [0, 1, 0], "Id 6 is outside the embedding table"),
        ([[-1], [], [2]], [0, 1, 0], "Id -1 is outside"),
        ([[1], [2]], [0, 1, 0], r"'words' is \[2, 1\], 'label' is \[3\].*rows"),
    ],
)
def test_bad_ragged_feeds_change_nothing(words, labels, message, workers):
    dpt.enable_static()
    ids, label = static.data("words", [-1, 1], "int64", 1), static.data("label", [-1], "int64")
    bags = static.nn.sequence_pool(static.nn.embedding(ids, [6, 4], is_sparse=True), "sum")
    dpt.optimizer.Adagrad(0.1).minimize(F.cross_entropy(static.nn.fc(bags, 2), label))
    executor, program = static.Executor(), static.default_main_program()
    executor.run(static.default_startup_program())
    parameters = program.all_parameters()
    before = [parameter.numpy() for parameter in parameters]
    if workers:
        program = static.CompiledProgram(program).with_data_parallel(
            places=static.cpu_places(workers)
        )
    with pytest.raises(ValueError, match=message):
        executor.run(program, {"words": words, "label": labels})
    for parameter, values in zip(parameters, before, strict=True):
        np.testing.assert_array_equal(parameter, values)
    executor.run(program, {"words": [[1], [], [2, 5]], "label": [0, 1, 0]})
    assert (parameters[0].numpy() != before[0]).any(1).tolist() == [0, 1, 1, 0, 0, 1]


def test_separate_inputs_in_a_list_are_refused():
    step = dpt.data_parallel(lambda pair: pair[0].sum())
    for pair in ([np.ones((2, 3)), np.ones(2)], [np.ones(2), np.ones(2)]):
        with pytest.raises((TypeError, ValueError), match="tuple"):
            step(pair)
    with pytest.raises(ValueError, match="ragged"):
        F.sequence_pool(np.ones((2, 3)), "sum")


def test_two_ragged_inputs_combine_token_by_token(decorate):
    table = dpt.to_tensor(TABLE)

    @decorate
    def step(ids, weights):
        weighted = F.embedding(ids, table) * dpt.unsqueeze(weights, 1)
        return F.sequence_pool(weighted, "sum"), weighted.sum() / weighted.shape[0], weighted

    ids = [np.array([1]), np.array([2]), np.array([0, 5])]
    weights = [np.array([2.0]), np.array([3.0]), np.array([1.0, -1.0])]
    expected = np.array([w @ TABLE[i] for i, w in zip(ids, weights, strict=True)])
    for given in (weights, np.concatenate(weights)):
        pooled, per_token, tokens = step(ids, given)
        np.testing.assert_array_equal(pooled, expected)
        np.testing.assert_array_equal(F.sequence_pool(tokens, "sum"), expected)
        assert float(per_token) == expected.sum() / 4


@pytest.mark.parametrize("settings", [{}, {"trace": False}])
@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.filterwarnings("ignore:CPU_NUM's helpers")
def test_token_counts_that_differ_are_refused(settings, workers, monkeypatch):
    monkeypatch.setenv("CPU_NUM", workers)
    step = dpt.data_parallel(lambda a, b: (a * b).sum(), **settings)
    with pytest.raises(ValueError, match=r"tokens, \{'a': 1, 'b': 50000\}, do not fit"):
        step([np.ones(1), np.ones(0)], [np.ones(25_000)] * 2)
    assert float(step([np.ones(2), np.ones(1)], [np.ones(2), np.ones(1)])) == 3


def test_a_batch_with_no_tokens_and_no_type(decorate):
    table = dpt.to_tensor(TABLE)
    step = decorate(lambda ids: F.sequence_pool(F.embedding(ids, table), "sum"))
    assert step([np.array([]), np.array([])]).tolist() == [[0, 0], [0, 0]]


def test_half_precision_pools_in_single(decorate):
    step = decorate(lambda x: F.sequence_pool(x, "average"))
    assert step([np.full(70_000, 2, "float16")]).tolist() == [2]


def test_a_gradient_stays_sparse_from_step_to_step(decorate):
    def train(decorate):
        table = dpt.to_tensor(TABLE, stop_gradient=False)
        optimizer = dpt.optimizer.Adam(0.1, parameters=[table], lazy_mode=True)
        add = decorate(lambda ids: (F.embedding(ids, table, sparse=True) ** 2).sum().backward())
        for update, rows in [(optimizer.step, [0, 1]), (decorate(optimizer.step), [2, 3])] * 2:
            for row in rows:
                add(np.array([row, row, 4]))
            update()
            optimizer.clear_grad()
        return table.numpy()

    np.testing.assert_allclose(train(decorate), train(lambda function: function), rtol=1e-12)
