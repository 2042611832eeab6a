import json
from decimal import Decimal, localcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn, static
from dpt.nn import functional as F
from tests.inference.onnx_runs import exported
from tests.nn import function_cases
from tests.nn.function_cases import SCORES
from tests.nn.transformer_cases import CLASSES, chances, numbers, results

RECORDED = json.loads(function_cases.RECORD.read_text())
del RECORDED["source"]


@pytest.fixture
def cases():
    dpt.set_default_dtype("float64")
    return function_cases.cases(dpt)


def test_values_and_gradients_are_paddles(cases):
    assert cases.keys() == RECORDED.keys()
    for name, function in cases.items():
        found = results(dpt, function, dpt.to_tensor(SCORES))
        for y, expected in zip(found, RECORDED[name], strict=True):
            # Paddle keeps some options, such as the norms' epsilon, in float32.
            assert_allclose(y.numpy(), np.array(expected), 1e-6, 1e-7, err_msg=name, strict=True)


def test_three_workers_agree_and_keep_their_rows(cases, monkeypatch):
    """One worker has no rows. The plan is interpreted, to spare the builds."""
    monkeypatch.setenv("CPU_NUM", "3")
    strategy = static.ExecutionStrategy()
    strategy.use_compiled_plan = False
    del cases["transformer"], cases["decoder cache"]
    cases["slopes"] = nn.RReLU()
    cases["gumbel"] = lambda x: F.gumbel_softmax(x, 0.5, hard=True)

    def run(x):
        dpt.seed(1)
        return [(y * y).sum() for f in cases.values() for y in results(dpt, f, x.detach())]

    step, x = dpt.data_parallel(run, exec_strategy=strategy), SCORES[:2]
    assert_allclose(*([y.item() for y in ys] for ys in (step(x), run(dpt.to_tensor(x)))), 1e-12)
    assert "all-gather" not in step.explain().replace("_", "-")


def test_exported_values_are_paddles(cases, tmp_path):
    """ONNX Runtime has no Erf in float64, which the whole transformer's GELU needs."""
    names = [name for name in cases if name not in ("transformer", "decoder cache")]
    spec = [static.InputSpec([5, 4], "float64")]
    session = exported(lambda x: [cases[name](x) for name in names], spec, tmp_path / "model")
    for name, found in zip(names, session([SCORES]), strict=True):
        assert_allclose(found, RECORDED[name][0], 1e-6, 1e-7, err_msg=name)


def test_a_transformer_exports_with_free_lengths(tmp_path):
    model = nn.Transformer(4, 2, 1, 1, 6, layer_norm_eps=0.5).eval()
    assert {x.epsilon for x in model.sublayers() if isinstance(x, nn.LayerNorm)} == {0.5}

    def forward(src, tgt):
        return model(src, tgt, tgt_mask=model.generate_square_subsequent_mask(dpt.shape(tgt)[1]))

    session = exported(forward, [static.InputSpec([-1, -1, 4])] * 2, tmp_path / "model")
    inputs = [numbers(2, length, 4).astype("float32") for length in (5, 3)]
    assert_allclose(session(inputs)[0], forward(*inputs).numpy(), atol=1e-5)


def test_one_name_gives_a_static_transformer_distinct_weights():
    count = len(nn.Transformer(4, 2, 2, 2, 6).parameters())
    dpt.enable_static()
    nn.Transformer(4, 2, 2, 2, 6, weight_attr="w", bias_attr=["a", "b"])
    assert len(static.default_main_program().all_parameters()) == count


def test_a_subclass_of_the_encoder_layer_need_not_know_the_epsilon():
    class Block(nn.TransformerEncoderLayer):
        def __init__(self, d_model, nhead, dim_feedforward, **options):
            assert "layer_norm_eps" not in options
            super().__init__(d_model, nhead, dim_feedforward, **options)

    assert len(nn.TransformerEncoder(Block(4, 2, 6), 2).layers) == 2


def ones(x):
    return dpt.ones_like(x)


STRAINED = {
    "celu": (F.celu, [1e-25, 30, 1e25]),
    "tanhshrink": (F.tanhshrink, [1e-10, 1e-3, 0.7, 1e25]),
    "distance": (lambda x: F.pairwise_distance(x, -x, epsilon=0), [1e-25, 1e25]),
    "soft margin": (lambda x: F.soft_margin_loss(x, ones(x), "none"), [1e-25, 25, 1e25]),
    "multi-label": (lambda x: F.multi_label_soft_margin_loss(x, x > 0), [25]),
    "multi margin": (lambda x: F.multi_margin_loss(x + 1e8, CLASSES), [1e-25]),
    "cosine": (lambda x: F.cosine_embedding_loss(x, x * x.sign(), np.ones(5)), [1e-10, 1e25]),
    "triplet": (lambda x: F.triplet_margin_loss(x, x * -4, x / 2), [1e-25, 1e25]),
    "focal": (lambda x: F.sigmoid_focal_loss(x, ones(x), gamma=0.5), [1e-25, 200, 1e25]),
    "easy focal": (lambda x: F.sigmoid_focal_loss(x.abs() + 16, ones(x)), [1e-25]),
    "log_loss": (lambda x: F.log_loss(x.abs(), ones(x) - 1, 1e-12), [1e-9]),
    "poisson": (lambda x: F.poisson_nll_loss(x.abs() * 1.0, x.abs(), False, True), [1e6]),
    "gaussian": (lambda x: F.gaussian_nll_loss(x, -x, x.abs()), [1e25]),
}


@pytest.mark.parametrize("name", STRAINED)
def test_float32_keeps_its_digits_on_huge_and_tiny_inputs(name):
    function, scales = STRAINED[name]
    for x in ((SCORES * scale).astype("float32") for scale in scales):
        runs = (results(dpt, function, dpt.to_tensor(x, t)) for t in ("float32", "float64"))
        for found, truth in zip(*runs, strict=True):
            assert np.isfinite(found.numpy()).all()
            assert_allclose(found.numpy(), truth.numpy(), 5e-6, 5e-7 * truth.abs().max().item())


def test_tanhshrink_against_sixty_digits():
    points = [1e-9, 1e-3, 0.3, 0.707, 0.708, 2.0]
    with localcontext(prec=60):
        truths = [float(x - 1 + 2 / ((2 * x).exp() + 1)) for x in map(Decimal, points)]
    assert_allclose(F.tanhshrink(np.array(points)).numpy(), truths, 1e-14)


def test_formulas_from_which_paddle_departs_or_that_it_has_only_in_float32():
    p, y, weight = chances(5, 4), chances(5, 4, seed=1), np.arange(1.0, 5)
    expected = -y * np.log(p + 1e-4) - (1 - y) * np.log(1 - p + 1e-4)
    assert_allclose(F.log_loss(p, y).numpy(), expected)

    is_right = np.eye(4, dtype=bool)[CLASSES]
    hinges = np.maximum(weight[CLASSES, None] * (1 - SCORES[is_right][:, None] + SCORES), 0)
    found = F.multi_margin_loss(SCORES, CLASSES, 2, weight=weight, reduction="none")
    assert_allclose(found.numpy(), (hinges**2 * ~is_right).mean(1))

    variance = dpt.to_tensor([0.0, 2.0], stop_gradient=False)
    F.gaussian_nll_loss(np.ones(2), np.zeros(2), variance, False, 0.5, "sum").backward()
    assert_allclose(variance.grad.numpy(), [-1, 0.125])


def test_gumbel_draws_follow_the_softmax_and_take_a_falling_temperature():
    wanted, traces = np.array([0.1, 0.0, 0.6, 0.3]), []
    scores = np.tile([np.log(0.1), -np.inf, np.log(0.6), np.log(0.3)], (4000, 1))

    @dpt.data_parallel
    def draw(x, temperature):
        traces.append(temperature)
        return F.gumbel_softmax(x, temperature, hard=True)

    for temperature in (2.0, 0.1):
        assert_array_equal(np.unique(drawn := draw(scores, temperature).numpy()), [0, 1])
        assert_allclose(drawn.mean(0), wanted, atol=0.03)
    with pytest.raises(ValueError, match=r"must be positive, not 0\.0"):
        draw(scores, 0.0)
    assert len(traces) == 1

    def gradient(hard):
        dpt.seed(2)
        return results(dpt, lambda x: F.gumbel_softmax(x, 0.5, hard, 0), dpt.to_tensor(SCORES))[1]

    assert_allclose(gradient(True).numpy(), gradient(False).numpy())


def test_rrelu_draws_its_slopes_only_in_training():
    dpt.enable_static()
    y, main = nn.RReLU(0.25, 0.75)(static.data("x", [-1])), static.default_main_program()
    run, feed = static.Executor().run, {"x": -np.ones(999, "float32")}
    assert_allclose(np.quantile(run(main, feed, [y])[0], [0, 0.5, 1]), [-0.75, -0.5, -0.25], 0.05)
    assert_array_equal(run(main.clone(for_test=True), feed, [y])[0], -0.5)


X = np.ones((5, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.celu(X, 0), "must not be 0"),
        (lambda: F.softshrink(X, -1), "at least 0, not -1"),
        (lambda: F.glu(X, 0), r"axis 0 of shape \[5, 4\]"),
        (lambda: F.maxout(X, 3), "no runs of 3"),
        (lambda: nn.Unflatten(1, [3, -1])(X), "cannot become"),
        (lambda: nn.Bilinear(4, 3, 2)(X, X), r"weight of \[2, 4, 3\]"),
        (lambda: F.margin_ranking_loss(X[:, :1], X[:, :1], X[:, 0]), "every row with every other"),
        (lambda: F.hinge_embedding_loss(X, X * 0), "label is 0.0, but must be 1 or -1"),
        (lambda: F.soft_margin_loss(X, X * 0), "must be 1 or -1"),
        (lambda: F.cosine_embedding_loss(X, X, X[:, :1]), r"and \[5, 1\]"),
        (lambda: F.multi_margin_loss(X, CLASSES + 1), "Label 4 is out of range"),
        (lambda: F.triplet_margin_loss(X, X, X[:1]), "must have one shape"),
        (lambda: F.triplet_margin_loss(X, X, X, reduction="max"), "reduction must be"),
        (lambda: F.sigmoid_focal_loss(X, X, X[0]), "must be one number"),
        (lambda: F.dice_loss(X, CLASSES), r"not \[5, 4\] and \[5\]"),
        (lambda: F.gaussian_nll_loss(X, X, -X), r"variance -1\.0 is negative"),
        (lambda: F.gaussian_nll_loss(X, X, X[0]), r"not \[4\]"),
        (lambda: nn.Transformer(4, 2, weight_attr=[None] * 4), "up to 3"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
