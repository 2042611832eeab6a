"""What the compiler keeps out of memory by itself: attention's dropout factors, and logits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt import static
from dpt.compiler import logits
from dpt.nn import functional as F
from tests.plans import plan_of

UNCOMPILED = static.ExecutionStrategy(use_compiled_plan=False)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def assert_as_eager(function, *arguments, tolerance=2e-5, **options):
    """Returns the sizes of all that the step computes."""
    dpt.seed(4)
    expected = function(*(x if isinstance(x, float) else dpt.to_tensor(x) for x in arguments))
    dpt.seed(4)
    step = dpt.data_parallel(function, **options)
    for found, truth in zip(step(*arguments), expected, strict=True):
        assert_allclose(found.numpy(), truth.numpy(), tolerance, tolerance, strict=True)
    program = plan_of(step).program
    return {y.shape for x in program if not x.op.view for y in x.outputs}


def attending(causal, p=None):
    def run(q, k, v, given_p):
        q.stop_gradient = k.stop_gradient = v.stop_gradient = False
        y = F.scaled_dot_product_attention(q, k, v, None, p or given_p, causal)
        return y, *dpt.grad(y, [q, k, v], y.detach().sin()), dpt.rand([1])

    return run


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "p"),
    [(37, 21, False, 0.3), (19, 35, True, None), (2, 9, True, 1)],
)
def test_attention_draws_eager_codes_masks_and_stores_none(queries, keys, causal, p, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "4")
    q, k = normal(3, queries, 4, 5), normal(3, keys, 2, 5)
    shapes = assert_as_eager(attending(causal, p), q, k, k[::-1] * 2, 0.6)
    assert not any(shape[-2:] == (queries, keys) for shape in shapes)


CLASSES = 23
X, LABELS = normal(5, 9, 6), np.random.default_rng(0).integers(CLASSES, size=(5, 9))
LABELS[1, 3:] = -100
WEIGHTS = np.abs(normal(CLASSES))


def flat(z, y, **options):
    return F.cross_entropy(z.reshape([-1, CLASSES]), y.reshape([-1]), **options)


def with_accuracy(z, y):
    return flat(z[:, :-1], y[:, 1:]) + (z.argmax(-1) == y).astype("float32").mean()


TILED = {
    "plain": F.cross_entropy,
    "shifted": lambda z, y: flat(z[:, :-1], y[:, 1:]),
    "sliced twice": lambda z, y: F.cross_entropy(z[:, 1:][:, :-1], y[:, 2:], reduction="sum"),
    "weighted": lambda z, y: flat(z[:, 1:], y[:, 1:], weight=WEIGHTS, label_smoothing=0.1),
    "by token": lambda z, y: (F.cross_entropy(z, y, reduction="none") * (y % 2)).mean(),
    "capped": lambda z, y: flat(dpt.tanh(z / 3) * 3, y) / 4,
    "with accuracy": with_accuracy,
    "log-probabilities": lambda z, y: F.nll_loss(F.log_softmax(z.flatten(0, 1)), y.flatten()),
}
WHOLE = {
    "perplexity": lambda z, y: flat(z, y).exp() / 50,
    "centred": lambda z, y: flat(z - z.mean(0), y),
}


@pytest.fixture
def small_tiles(monkeypatch):
    for name, limit in {"LEAST_BYTES": 0, "TILE_BYTES": 0, "TILE_ROWS": 7}.items():
        monkeypatch.setattr(logits, name, limit)


def training(loss_of, tied=False, precision=None):
    table, bias = (dpt.to_tensor(x, stop_gradient=False) for x in (normal(CLASSES, 6), WEIGHTS))

    def run(x, y):
        x.stop_gradient = False
        with dpt.amp.auto_cast(bool(precision), dtype="float16"):
            h = x + F.embedding(y % CLASSES, table)
            z = (
                dpt.matmul(h, table, transpose_y=True) + bias
                if tied
                else F.linear(x, table.T * 1, bias)
            )
            loss = loss_of(z, y)
        return loss, *dpt.grad(loss, [x, table, bias])

    return run


def most_logits(shapes):
    """In rows. A matrix as large as the weight does not count."""
    return max(np.prod(shape[:-1]) for shape in shapes if shape[-1:] == (CLASSES,))


@pytest.mark.parametrize("name", [*TILED, *WHOLE])
@pytest.mark.parametrize("shards", ["1", "6"])
def test_a_loss_that_treats_each_row_alone_sees_tiles(name, shards, small_tiles, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", shards)
    run = training((TILED | WHOLE)[name], tied=shards == "1")
    shapes = assert_as_eager(run, X, LABELS, exec_strategy=UNCOMPILED)
    if name != "weighted":  # whose total weight takes a loop of its own
        assert (most_logits(shapes) <= 7) == (name in TILED)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"micro_batches": 2}, marks=pytest.mark.slow)]
)
def test_compiled_tiles_add_up_the_weights_gradient(options, small_tiles):
    shapes = assert_as_eager(training(TILED["weighted"], tied=True), X, LABELS, **options)
    assert most_logits(shapes) <= 7


def test_two_heads_with_sharded_weights_have_tiles_of_their_own(small_tiles, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    heads = dpt.nn.LayerList(dpt.nn.Linear(6, CLASSES) for _ in range(2))

    def run(x, y):
        loss = sum(TILED["shifted"](dpt.recompute(head, x), y) for head in heads)
        return loss, *dpt.grad(loss, heads.parameters())

    sharded = static.BuildStrategy(shard_parameters=True)
    shapes = assert_as_eager(run, X, LABELS, exec_strategy=UNCOMPILED, build_strategy=sharded)
    assert most_logits(shapes) <= 7


def test_tiles_follow_auto_cast(small_tiles):
    run = training(TILED["shifted"], precision=True)
    assert (
        most_logits(assert_as_eager(run, X, LABELS, tolerance=2e-3, exec_strategy=UNCOMPILED)) <= 7
    )


def test_tiles_add_up_a_16_bit_gradient_in_float32(small_tiles):
    """In float16, 2,048 is too large to take up a tile's term of under 1."""
    weight = dpt.zeros([1, 2], "float16")
    weight.stop_gradient = False
    x = np.full((7 * 9, 1), 0.25, "float16")
    x[:7] = [4096], *[[0]] * 6

    def run(x, y):
        loss = F.cross_entropy(dpt.matmul(x, weight).astype("float32"), y, reduction="sum")
        return dpt.grad(loss, weight)

    step = dpt.data_parallel(run, exec_strategy=UNCOMPILED)
    assert step(x, np.zeros(len(x), "int64"))[0].tolist() == [[-2056, 2056]]  # 2,055, rounded


def test_logits_that_are_fetched_stay_whole(small_tiles):
    def run(x, y):
        z = dpt.matmul(x, normal(6, CLASSES))
        return z, flat(z, y)

    assert most_logits(assert_as_eager(run, X, LABELS, exec_strategy=UNCOMPILED)) == 45


@pytest.mark.slow
def test_workers_tile_large_logits(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    x, y = normal(3, 700, 8), np.random.default_rng(1).integers(4000, size=(3, 700))
    head = dpt.nn.Linear(8, 4000)

    def run(x, y):
        loss = F.cross_entropy(head(x)[:, :-1], y[:, 1:], reduction="sum") / 100
        return loss, *dpt.grad(loss, head.parameters())

    shapes = assert_as_eager(run, x, y)
    assert max(map(np.prod, shapes)) <= logits.TILE_ROWS * 4000
