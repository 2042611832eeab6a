import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn, static
from dpt.nn import functional as F
from dpt.testing import check_grad
from tests.nn import transformer_cases
from tests.nn.transformer_cases import SEEN, numbers, results

RECORDED = json.loads(transformer_cases.RECORD.read_text())
del RECORDED["source"]


@pytest.fixture
def cases():
    dpt.set_default_dtype("float64")
    yield transformer_cases.cases(dpt)
    dpt.set_default_dtype("float32")


def assert_recorded(name, found):
    for tensor, expected in zip(found, RECORDED[name], strict=True):
        # Paddle smooths labels, and adds the norms' epsilon, in float32.
        assert_allclose(tensor.numpy(), np.array(expected), 1e-7, 1e-7, err_msg=name, strict=True)


@pytest.mark.parametrize("name", RECORDED)
def test_values_and_gradients_are_paddles(cases, name):
    x, function = cases[name]
    assert_recorded(name, results(dpt, function, dpt.to_tensor(x)))


def test_three_workers_agree_and_keep_their_rows(cases, monkeypatch):
    """With 2 rows, one worker has none."""
    monkeypatch.setenv("CPU_NUM", "3")
    rows = dict.fromkeys(["padding", "take", "triangles", "bce", "smoothed weighted"], 5)
    rows |= dict.fromkeys(["cross-attention", "norm after", "topk"], 2)

    def run(inputs):
        found = {name: results(dpt, cases[name][1], x) for name, x in inputs.items()}
        return {name: [(y * y).sum() for y in ys] for name, ys in found.items()}

    inputs, step = {name: cases[name][0][:n] for name, n in rows.items()}, dpt.data_parallel(run)
    expected = run({name: dpt.to_tensor(x) for name, x in inputs.items()})
    for name, sums in step(inputs).items():
        assert_allclose([x.item() for x in sums], [x.item() for x in expected[name]], 1e-12)
    assert "all-gather" not in step.explain().replace("_", "-")


def plain_attention(q, k, v, bias=0.0, is_causal=False):
    scores = np.einsum("bihd,bjhd->bhij", q, k, dtype="float64") / np.sqrt(q.shape[-1]) + bias
    weights = np.exp(scores) * (np.tri(*scores.shape[2:]) if is_causal else 1)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhij,bjhd->bihd", weights, v)


def sequences(queries=3, keys=3, width=2, value_width=2, samples=5):
    shapes = (queries, 2, width), (keys, 2, width), (keys, 2, value_width)
    return [numbers(samples, *shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_and_two_orders_of_gradients(is_causal):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)

    inputs = [*sequences(2, 3, 2, 1, samples=1), numbers(2, 3)]
    assert_allclose(attend(*inputs).numpy(), plain_attention(*inputs, is_causal))
    options = {"dtypes": ["float64"], "modes": ["eager"]}
    check_grad(attend, inputs, [0, 1, 2], **options)
    check_grad(attend, inputs, [3], **options)

    def slope(q, *others):
        q.stop_gradient = False
        mixed = F.gelu(F.layer_norm(attend(q, *others)[..., 0], 2, epsilon=0.1))
        return dpt.grad(mixed, q, create_graph=True)[0]

    check_grad(slope, inputs, [0, 1, 2], **options)


@pytest.mark.parametrize("decorate", [lambda f: f, dpt.data_parallel], ids=["eager", "step"])
def test_a_query_that_sees_nothing_gives_zeros(decorate):
    seen = SEEN.copy()
    seen[1] = False

    def attend(*inputs):
        for x in inputs:
            x.stop_gradient = False
        y = F.scaled_dot_product_attention(*inputs, seen, is_causal=True)
        return y, *dpt.grad(y * y, inputs)

    found = decorate(attend)(*(dpt.to_tensor(x, "float32") for x in sequences()))
    expected = plain_attention(*sequences(), np.where(seen, 0, -np.inf), True)
    assert_allclose(found[0].numpy(), expected, atol=1e-6)
    for x in found:
        assert np.isfinite(x.numpy()).all() and not x.numpy()[1].any()


def test_dropout_is_that_of_the_weights_at_any_worker_count(monkeypatch):
    q, k, _ = (x.astype("float32") for x in sequences())
    v = np.tile(np.eye(3, dtype="float32")[:, None], (5, 1, 2, 1))  # the result is the weights

    def attend(q, k, v, training=True):
        dpt.seed(3)
        return F.scaled_dot_product_attention(q, k, v, None, 0.5, training=training)

    whole = attend(q, k, v, training=False).transpose([0, 2, 1, 3])
    assert_allclose(whole.sum(-1).numpy(), 1, 1e-6)
    expected = F.dropout(dpt.seed(3) or whole, 0.5).transpose([0, 2, 1, 3]).numpy()
    assert 0.3 < (expected == 0).mean() < 0.7
    monkeypatch.setenv("CPU_NUM", "3")
    for run in (attend, dpt.data_parallel(attend)):
        assert_allclose(run(q, k, v).numpy(), expected, 1e-5)


def test_auto_cast_rounds_the_products():
    inputs = [dpt.to_tensor(x, "float32") for x in sequences()]
    with dpt.amp.auto_cast(dtype="bfloat16"):
        y = F.scaled_dot_product_attention(*inputs, SEEN)
    assert y.dtype == dpt.bfloat16
    expected = plain_attention(*sequences(), np.where(SEEN, 0, -np.inf))
    assert_allclose(y.astype("float32").numpy(), expected, atol=2e-2)


def test_rms_norm():
    layer, x = nn.RMSNorm([3, 4], 0.1), numbers(5, 3, 4)
    assert list(layer.state_dict()) == ["weight"]
    layer.weight.set_value(numbers(12, seed=1).astype("float32"))
    expected = x / np.sqrt((x**2).mean((1, 2), keepdims=True) + 0.1) * numbers(3, 4, seed=1)
    assert_allclose(layer(x).numpy(), expected, 1e-6)


def test_a_static_encoder_trains_at_any_size_and_drops_nothing_in_a_test():
    dpt.enable_static()
    try:
        with static.program_guard(main := static.Program(), startup := static.Program()):
            block = nn.TransformerEncoderLayer(4, 2, 6, 0.3, weight_attr="w")
            encoder, x = nn.TransformerEncoder(block, 2), static.data("x", [-1, -1, 4])
            y = encoder(x, dpt.tril(dpt.ones([x.dims[1]] * 2, "bool")))
            expected = encoder.eval()(x, dpt.triu(dpt.full([x.dims[1]] * 2, -1e9), 1))
            test, loss = main.clone(for_test=True), y[..., 0].mean()
            dpt.optimizer.SGD(0.3).minimize(loss)
        assert len(main.all_parameters()) == 32
        run = static.Executor().run
        run(startup)
        feeds = [{"x": numbers(*shape, 4).astype("float32")} for shape in [(5, 3), (2, 7)]]
        losses = [run(main, feed, [loss])[0] for feed in feeds * 4]
        assert losses[-1] < losses[1] - 0.5
        assert_array_equal(*run(test, feeds[1], [y, expected]))
    finally:
        dpt.disable_static()


Q = np.zeros((5, 3, 2, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.scaled_dot_product_attention(Q, Q[..., :3], Q), r"2, 4\], a key of .* 2, 3\]"),
        (lambda: F.scaled_dot_product_attention(Q, Q, Q[:, :2]), r"a value of \[5, 2, 2, 4\]"),
        (lambda: F.scaled_dot_product_attention(Q[0], Q[0], Q[0]), "batch, length, heads, width"),
        (lambda: F.scaled_dot_product_attention(Q, Q, Q, SEEN[:, 0, 0]), r"\[5, 3\].*\[5, 2, 3, 3"),
        (lambda: F.scaled_dot_product_attention(Q, Q, Q, None, 2), "between 0 and 1"),
        (lambda: nn.MultiHeadAttention(5, 2), "5 and 2"),
        (lambda: nn.MultiHeadAttention(4, 2)(Q), r"length, 4\], not \[5, 3, 2, 4\]"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 6, activation="rellu"), "not 'rellu'"),
        (lambda: nn.RMSNorm(3)(Q), r"\[5, 3, 2, 4\] must end with \[3\]"),
        (lambda: F.binary_cross_entropy(Q, Q[0]), r"\[5, 3, 2, 4\].*not \[3, 2, 4\]"),
        (lambda: F.binary_cross_entropy(Q + 2, Q), "2.0 is not from 0 to 1"),
        (lambda: F.binary_cross_entropy_with_logits(Q[0], Q[0], Q), "cannot be stretched"),
        (lambda: F.label_smooth(Q, np.ones(3)), r"shape \[1, 4\], not \[3\]"),
        (lambda: F.cross_entropy(Q[0, 0], [0, 1], label_smoothing=1.5), "from 0 to 1, but is 1.5"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_pos_weight_scales_the_term_for_yes():
    x, y, weight = numbers(5, 4) * 3, numbers(5, 4) > 0, np.arange(4.0)
    expected = np.where(y, weight * np.logaddexp(0, -x), np.logaddexp(0, x))
    assert_allclose(nn.BCEWithLogitsLoss(None, "none", weight)(x, y).numpy(), expected)


def test_smoothing_leaves_ignored_labels_out():
    x, labels = numbers(3, 4), np.array([1, -100, 3])
    loss = nn.CrossEntropyLoss(label_smoothing=0.2)
    assert loss(x, labels).item() == pytest.approx(loss(x[::2], labels[::2]).item())


def test_warm_up_leads_into_a_cosine():
    lr = dpt.optimizer.lr
    schedule = lr.LinearWarmup(lr.CosineAnnealingDecay(1.0, 4, eta_min=0.2), 2, 0, 1.0)
    rates = [(schedule(), schedule.step())[0] for _ in range(7)]
    assert_allclose(rates, [0, 0.5, 1, 0.6 + 0.08**0.5, 0.6, 0.6 - 0.08**0.5, 0.2])
