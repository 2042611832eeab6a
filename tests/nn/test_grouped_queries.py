import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt import nn
from dpt.nn import functional as F
from tests.nn.test_transformers import plain_attention
from tests.nn.transformer_cases import numbers


def sequences(queries, shared=2, samples=2):
    shapes = (queries, 6, 2), (3, shared, 2), (3, shared, 4)
    return [numbers(samples, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def with_gradients(attend, *inputs):
    for x in inputs:
        x.stop_gradient = False
    y = attend(*inputs)
    return y, *dpt.grad(y * y, inputs)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize("mask_heads", [1, 6])
@pytest.mark.parametrize("is_causal", [False, True])
def test_neighbouring_heads_share_a_key(queries, shared, mask_heads, is_causal):
    q, k, v = sequences(queries, shared)
    mask, group = numbers(2, mask_heads, queries, 3), 6 // shared
    expected = plain_attention(q, k.repeat(group, 2), v.repeat(group, 2), mask, is_causal)
    assert_allclose(F.scaled_dot_product_attention(q, k, v, mask, 0, is_causal).numpy(), expected)

    def grouped(q, k, v, mask):
        dpt.seed(1)
        return F.scaled_dot_product_attention(q, k, v, mask, 0.3, is_causal)

    def repeated(q, k, v, mask):
        return grouped(q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2), mask)

    runs = [with_gradients(f, *map(dpt.to_tensor, (q, k, v, mask))) for f in (grouped, repeated)]
    for found, wanted in zip(*runs, strict=True):
        assert_allclose(found.numpy(), wanted.numpy(), atol=1e-12)


def test_three_workers_keep_their_rows(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")

    def run(q, k, v):
        runs = (with_gradients(F.scaled_dot_product_attention, x * 1, k, v) for x in (q, q[:, :1]))
        return [(y * y).sum() for found in runs for y in found]

    inputs, step = [x.astype("float32") for x in sequences(3)], dpt.data_parallel(run)
    expected = [x.item() for x in run(*map(dpt.to_tensor, inputs))]
    assert_allclose([x.item() for x in step(*inputs)], expected, 1e-5)
    assert "all-gather" not in step.explain().replace("_", "-")


def test_the_layer_decodes_from_a_smaller_cache():
    layer, x = nn.MultiHeadAttention(12, 6, num_kv_heads=2), dpt.randn([2, 3, 12])
    assert layer.k_proj.weight.shape == layer.v_proj.weight.shape == [12, 4]
    whole, cache = layer(x, attn_mask=np.tri(3, dtype=bool)), layer.gen_cache(x)
    for i in range(3):
        token, cache = layer(x[:, i : i + 1], cache=cache)
        assert_allclose(token.numpy()[:, 0], whole.numpy()[:, i], atol=1e-5)
    assert cache.k.shape == [2, 2, 3, 2]


def test_heads_that_form_no_groups_are_refused():
    with pytest.raises(ValueError, match=r"key of \[2, 3, 4, 2\].*heads divides"):
        F.scaled_dot_product_attention(*sequences(3, 4))
    with pytest.raises(ValueError, match="6 and 4"):
        nn.MultiHeadAttention(12, 6, num_kv_heads=4)
