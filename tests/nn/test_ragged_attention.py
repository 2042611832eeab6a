"""Attention, positions and padding on ragged batches, against each sample alone and padded ones."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.ops.checks import DataError

MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 1, 0], [1] * 5])


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape).astype("float32")


def ragged(lengths, *token, seed=0):
    return np.split(normal(sum(lengths), *token, seed=seed), np.cumsum(lengths)[:-1])


def with_gradients(function):
    def run(*inputs):
        inputs = [dpt.to_tensor(x) if isinstance(x, np.ndarray) else x for x in inputs]
        wanted = [x for x in inputs[:3] if x.dtype.kind == "f"]
        for x in wanted:
            x.stop_gradient = False
        y = function(*inputs)
        return y, *dpt.grad(y, wanted, dpt.sin(y.detach() * 2))

    return run


@pytest.mark.parametrize("causal", [False, True])
def test_each_sample_attends_as_if_it_were_alone(causal):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)

    def packed(q, k, v):
        return attend(q, k, v, k[:, 0, 0] > -1)

    def alone(q, k, v):
        return attend(q[None], k[None], v[None], k[:, 0, 0] > -1)[0]

    step = dpt.data_parallel(with_gradients(packed))
    for queries, keys in [([3, 0, 40, 1, 17], [5, 2, 37, 0, 17]), ([0, 2, 0, 0, 0], [0] * 5)]:
        inputs = ragged(queries, 4, 9), ragged(keys, 2, 9, seed=1), ragged(keys, 2, 20)
        each = [
            with_gradients(alone)(*(x.astype("float64") for x in sample))
            for sample in zip(*inputs, strict=True)
        ]
        for found, truths in zip(step(*inputs), zip(*each, strict=True), strict=True):
            assert_allclose(found.numpy(), dpt.concat(truths).numpy(), 1e-5, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("workers", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_an_unpadded_batch_drops_what_the_padded_one_does(dtype, workers, monkeypatch):
    layer = nn.TransformerEncoderLayer(6, 3, 8, dropout=0.3).astype(dtype)

    def with_padding(x, mask):
        return layer(x, mask.unsqueeze([1, 2])) * mask.unsqueeze(2).astype(dtype)

    def without(x, mask):
        return F.sequence_pad(layer(F.sequence_unpad(x, mask)), 0, mask=mask)[0]

    monkeypatch.setenv("CPU_NUM", str(workers or 1))
    step = dpt.data_parallel(with_gradients(without)) if workers else with_gradients(without)
    results = []
    for run in (with_gradients(with_padding), step):
        dpt.seed(3)
        results.append([*run(normal(5, 5, 6).astype(dtype), MASK), dpt.rand([2])])
    for truth, found in zip(*results, strict=True):
        assert_allclose(found.numpy(), truth.numpy(), 1e-5, 1e-5)
    assert not workers or step.explain().count("all_gather") == 2  # of the results


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(9, 6), nn.Embedding(7, 6)
        self.block = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.3)

    def forward(self, ids):
        x = self.words(ids) + self.positions(F.sequence_positions(ids))
        return F.sequence_pool(self.block(x), "average")


TEXTS = [np.array(ids, "int64") for ids in ([1, 5, 2], [], [8], [3, 3, 0, 7, 4], [6, 1])]


@pytest.mark.slow
def test_a_ragged_transformer_is_the_same_on_any_workers(monkeypatch):
    model = Classifier()

    def run(ids):
        dpt.seed(1)
        y = model(ids)
        return y, *dpt.grad((y * y[:, :1]).sum(), model.parameters())

    monkeypatch.setenv("CPU_NUM", "3")
    for found, truth in zip(dpt.data_parallel(run)(TEXTS), run(TEXTS), strict=True):
        assert_allclose(found.numpy(), truth.numpy(), 1e-5, 1e-5)
    ids = TEXTS[3]
    alone = model.eval().block((model.words(ids) + model.positions.weight[:5])[None]).mean(1)
    assert_allclose(model(TEXTS)[3:4].numpy(), alone.numpy(), 1e-5, 1e-5)


def test_a_step_follows_the_number_of_tokens():
    """Its calls are prepared once, and then aimed at each run's arrays."""
    model = Classifier().eval()

    def run(ids):
        y = model(ids)
        return y, *dpt.grad((y * y[:, :1]).sum(), model.parameters())

    step = dpt.data_parallel(run)
    for lengths in [(1, 0), (2, 1), (7, 6), (0, 1), (0, 0), (1, 1), (3, 3)]:
        ids = [np.arange(n) for n in lengths]
        for found, truth in zip(step(ids), run(ids), strict=True):
            assert_allclose(found.numpy(), truth.numpy(), 1e-5, 1e-5)


def test_a_ragged_transformer_is_saved_and_exported(tmp_path):
    model, specs = Classifier().eval(), [dpt.static.InputSpec([None], "int64", "ids", lod_level=1)]
    dpt.jit.save(model, tmp_path / "saved", specs)
    assert_allclose(dpt.jit.load(tmp_path / "saved")(TEXTS), model(TEXTS), 1e-5, 1e-5)
    dpt.onnx.export(model, tmp_path / "exported", specs)
    feeds = {"ids": np.concatenate(TEXTS), "ids.lengths": np.array(list(map(len, TEXTS)))}
    (found,) = onnxruntime.InferenceSession(tmp_path / "exported.onnx").run(None, feeds)
    assert_allclose(found, model(TEXTS), 1e-5, 1e-5)


def test_padding_goes_and_comes_back():
    ids, mask = np.arange(1, 26).reshape(5, 5), MASK

    def run(ids, mask):
        tokens = F.sequence_unpad(ids, mask)
        left, lengths = F.sequence_pad(tokens, -1, 5)
        back = F.sequence_pad(F.sequence_unpad(left, lengths), 0, mask=mask)[0]
        return left[3], lengths, back, F.sequence_positions(tokens)

    expected = [16, 18, 19, -1, -1], [3, 3, 0, 3, 5], (ids * mask).tolist(), [0, 1, 2] * 4 + [3, 4]
    for function in (run, dpt.data_parallel(run)):
        assert tuple(x.tolist() for x in function(ids, mask)) == expected


def test_what_does_not_fit_is_refused():
    with pytest.raises(DataError, match="a sample of 5 tokens does not fit its maxlen"):
        dpt.data_parallel(lambda x: F.sequence_pad(x, 0, 4))(TEXTS)
    with pytest.raises(DataError, match="a sample of 0 tokens does not fit its row of the mask"):
        F.sequence_pad(TEXTS, 0, mask=MASK)
    with pytest.raises(DataError, match="length has 6"):
        F.sequence_unpad(MASK, [1, 2, 6, 0, 0])
    q = ragged([2, 3], 2, 4)
    with pytest.raises(ValueError, match="as many samples"):
        F.scaled_dot_product_attention(q, q[:1], q[:1])
    with pytest.raises(ValueError, match="one entry for each key"):
        F.scaled_dot_product_attention(q, q, q, np.ones((5, 5), bool))
    with pytest.raises(ValueError, match="takes a ragged batch"):
        F.scaled_dot_product_attention(q, normal(5, 2, 4), normal(5, 2, 4))
