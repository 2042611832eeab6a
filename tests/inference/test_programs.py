"""save_inference_model and load_inference_model."""

import numpy as np
import pytest

import dpt
from dpt import nn, static
from dpt.inference import ModelError
from dpt.nn import functional as F
from tests.inference.models import assert_match, predictor_of

EXECUTOR = static.Executor()
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
LABELS = np.arange(8).reshape(8, 1) % 3


@pytest.fixture(autouse=True)
def static_mode(fresh_state):
    dpt.enable_static()


def start():
    EXECUTOR.run(static.default_startup_program())


def run_saved(prefix, *inputs):
    """The predictor's outputs, which the loaded program must give too."""
    program, names, fetches = static.load_inference_model(prefix, EXECUTOR)
    outputs = predictor_of(prefix).run(inputs)
    for runnable in (program, static.CompiledProgram(program)):
        assert_match(
            EXECUTOR.run(runnable, dict(zip(names, inputs, strict=True)), fetches), outputs
        )
    return outputs


class Trained:
    def __init__(self):
        self.x, self.label = static.data("x", [-1, 4]), static.data("label", [-1, 1], "int64")
        self.first, self.norm, self.last = nn.Linear(4, 5), nn.BatchNorm1D(5), nn.Linear(5, 3)
        self.hidden = F.dropout(self.norm(self.first(self.x)), 0.5)
        self.scores = self.last(self.hidden)
        self.loss = F.cross_entropy(self.scores, self.label)
        dpt.optimizer.Momentum(0.1, 0.9).minimize(self.loss)
        start()
        for _ in range(3):
            EXECUTOR.run(feed={"x": X, "label": LABELS})

    def by_numpy(self, x):
        w, b, scale, shift, mean, variance = (
            p.numpy() for p in [*self.first.parameters(), *self.norm.parameters()]
        )
        return self.head((x @ w + b - mean) / np.sqrt(variance + 1e-5) * scale + shift)

    def head(self, hidden):
        return hidden @ self.last.weight.numpy() + self.last.bias.numpy()


def test_a_trained_program_is_pruned_and_infers(prefix):
    model = Trained()
    before = repr(static.default_main_program())
    static.save_inference_model(prefix, [model.x], [model.scores], EXECUTOR)
    assert repr(static.default_main_program()) == before
    for rows in (8, 1, 0):
        assert_match(run_saved(prefix, X[:rows]), [model.by_numpy(X[:rows])])
    text = prefix.with_suffix(".program.json").read_text()
    for absent in ("label", "velocity", "random", "store", "require", "test_programs", "/"):
        assert absent not in text


def test_a_feed_may_be_an_intermediate_variable(prefix):
    model = Trained()
    static.save_inference_model(prefix, model.hidden, model.scores, EXECUTOR)
    program, names, (scores,) = static.load_inference_model(prefix, EXECUTOR)
    assert (names, scores.name) == ([model.hidden.name], model.scores.name)
    assert "sqrt" not in repr(program)
    hidden = np.ones((2, 5), "float32")
    assert_match(run_saved(prefix, hidden), [model.head(hidden)])
    assert_match(EXECUTOR.run(program, {names[0]: hidden}, scores.name), [model.head(hidden)])


def test_a_saved_loss_keeps_its_check_of_the_labels(prefix):
    model = Trained()
    static.save_inference_model(prefix, [model.x, model.label], [model.loss], EXECUTOR)
    test = static.default_main_program().clone(for_test=True)
    expected = EXECUTOR.run(test, {"x": X, "label": LABELS}, [model.loss])
    assert_match(run_saved(prefix, X, LABELS), expected)
    with pytest.raises(ValueError, match="Label 3 is out of range"):
        predictor_of(prefix).run([X, LABELS + 1])
    with pytest.raises(ValueError, match="matching numbers of rows"):
        predictor_of(prefix).run([X, LABELS[:3]])


def test_noise_may_be_the_feed_and_a_tensor_may_be_dropouts_p(prefix):
    layer, x = nn.Linear(10, 10), dpt.randn([10, 10])
    x.stop_gradient = False
    out = F.dropout(layer(x), p=dpt.rand([1]))
    dpt.optimizer.SGD().minimize(out.mean())
    start()
    fed, _ = EXECUTOR.run(fetch_list=[x, out])
    static.save_inference_model(prefix, [x], [out], EXECUTOR)
    assert_match(run_saved(prefix, fed), [fed @ layer.weight.numpy() + layer.bias.numpy()])


def test_a_p_that_inference_needs_stays_an_input(prefix):
    x, p = static.data("x", [-1, 4]), static.data("p", [1])
    out = F.dropout(x, p, mode="downscale_in_infer")
    static.save_inference_model(prefix, [x, p], [out], EXECUTOR)
    assert_match(run_saved(prefix, X, np.float32([0.25])), [X * 0.75])
    with pytest.raises(ValueError, match="p must be between 0 and 1, but is 2"):
        predictor_of(prefix).run([X, [2.0]])


def test_noise_in_a_model_goes_on_from_where_it_was_saved(prefix):
    x = static.data("x", [-1, 4])
    noisy = x + dpt.randn(dpt.shape(x))
    static.save_inference_model(prefix, [x], [noisy], EXECUTOR)
    predictor = predictor_of(prefix)
    for rows in (3, 3, 2):
        assert_match(predictor.run([X[:rows]]), EXECUTOR.run(None, {"x": X[:rows]}, [noisy]))


def test_ragged_feeds_may_be_inputs_or_intermediate(prefix):
    ids = static.data("ids", [-1, 1], "int64", lod_level=1)
    vectors = static.nn.embedding(ids, [7, 3])
    pooled = static.nn.sequence_pool(vectors, "max")
    start()
    table = static.default_main_program().all_parameters()[0].numpy()
    texts = [np.array([[1], [6], [2]]), np.array([[4]])]
    expected = np.stack([table[text].max(0) for text in texts])
    static.save_inference_model(prefix, [ids], [pooled], EXECUTOR)
    assert_match(run_saved(prefix, texts), [expected])
    with pytest.raises(ValueError, match="Id 7 is outside the embedding table"):
        predictor_of(prefix).run([[np.array([7])]])
    static.save_inference_model(prefix, [vectors], [pooled], EXECUTOR)
    assert_match(run_saved(prefix, [table[text] for text in texts]), [expected])


def test_a_feed_whose_size_is_a_product_of_others(prefix):
    x = static.data("x", [-1, -1, 4])
    rows = x.flatten(0, 1)
    static.save_inference_model(prefix, [rows], [rows.mean(0)], EXECUTOR)
    assert_match(run_saved(prefix, X), [X.mean(0)])
    with pytest.raises(ModelError, match=r"needs the size x\.0, which no feed has"):
        static.save_inference_model(prefix, [rows], [rows.reshape(dpt.shape(x))], EXECUTOR)


def test_fetches_may_repeat_and_be_feeds_or_weights(prefix):
    x, unused = static.data("x", [-1, 4]), static.data("unused", [1])
    weight = static.create_parameter([4, 2], "float32")
    start()
    weight.set_value(X[:2].T)  # not in C order
    static.save_inference_model(prefix, [unused, x], [x, weight, x], EXECUTOR)
    assert_match(run_saved(prefix, np.zeros(1), X), [X, X[:2].T, X])


def test_loaded_models_keep_their_own_weights(prefix, tmp_path):
    model = Trained()
    static.save_inference_model(prefix, [model.x], [model.scores], EXECUTOR)
    saved = model.by_numpy(X)
    EXECUTOR.run(feed={"x": X, "label": LABELS})
    trained = model.by_numpy(X)
    program, _, fetches = static.load_inference_model(prefix, EXECUTOR)
    assert_match([model.by_numpy(X)], [trained])
    x = program.block(0).var("x")
    static.save_inference_model(tmp_path / "again", x, fetches, EXECUTOR, program=program)
    assert_match(run_saved(tmp_path / "again", X), [saved])


def test_bad_requests_are_explained_and_write_nothing(prefix):
    model = Trained()
    gradient = static.default_main_program().block(0).var(model.last.weight.name + "@GRAD")
    with static.program_guard(static.Program()):
        foreign = static.data("foreign", [1])
    for feeds, fetches, message in [
        ([model.x], [model.loss], r"also depend on the inputs \['label'\]"),
        (["x"], [model.scores], "feed_vars takes variables, not str"),
        ([model.x, model.x], [model.scores], "Two of the model's inputs are named 'x'"),
        ([model.x], [], "no outputs"),
        ([model.x], [gradient], "exists only in training"),
        ([foreign], [model.scores], "belongs to another program"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            static.save_inference_model(prefix, feeds, fetches, EXECUTOR)
    with pytest.raises(ValueError, match="names no file"):
        static.save_inference_model(f"{prefix}/", [model.x], [model.scores], EXECUTOR)
    with static.scope_guard(static.Scope()), pytest.raises(RuntimeError, match="start-up program"):
        static.save_inference_model(prefix, [model.x], [model.scores], EXECUTOR)
    assert not prefix.parent.exists()
