"""Models that leave out their padding, against the same models computing all of it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt.models import from_pretrained
from dpt.models.padding import is_unaltered
from tests import jobs
from tests.models.checks import RECORDED, folder_of

# Padded on the right, on the left, all through, with holes, and not at all.
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 1, 0], [1] * 5])
IDS = np.random.default_rng(0).integers(2, 11, MASK.shape)


def with_dropout(name, folder):
    rates = {key: 0.2 for key in RECORDED[name]["config"] if "drop" in key}
    return from_pretrained(folder_of(name, folder, **rates)).train()


def differentiated(model):
    """Its results at the tokens, and their gradients."""

    def run(ids, mask):
        dpt.seed(5)
        y = model(ids, mask)
        y = y * dpt.unsqueeze(mask, 2).astype(y.dtype) if y.ndim == 3 else y
        weights = [x for x in model.parameters() if not x.stop_gradient]
        gradients = dpt.grad(y, weights, dpt.cos(y.detach()), allow_unused=True)
        return [y, *(x for x in gradients if x is not None)]

    return run


def check(model, skips=None, decorate=lambda run: run, masks=(MASK,)):
    run = differentiated(model)
    step = decorate(run)
    for mask in masks:
        ids = IDS[: len(mask), : mask.shape[1]]
        model.skip_padding = False
        expected = run(ids, mask)
        model.skip_padding = skips
        for found, truth in zip(step(ids, mask), expected, strict=True):
            assert_allclose(found.numpy(), truth.numpy(), 1e-4, 1e-5)
    return step


def rows_seen(model, monkeypatch):
    """The leading sizes of what the last block is given."""
    block, seen = model.base.blocks[-1], []
    forward = type(block).forward
    monkeypatch.setattr(
        type(block), "forward", lambda self, x, *rest: seen.append(x) or forward(self, x, *rest)
    )
    model(IDS, MASK)
    return seen[-1].shape[:-1]


@pytest.mark.parametrize(
    ("name", "skips", "tokens"),
    [
        ("bert-text", None, 16),
        ("roberta-text", None, 16),
        ("distilbert-text", None, 16),
        ("gpt2-text", None, 17),
        ("bert-tokens", True, 14),
        ("llama", True, 14),
    ],
)
def test_padding_is_left_out_and_nothing_else_changes(name, skips, tokens, tmp_path, monkeypatch):
    model = with_dropout(name, tmp_path)
    check(model, skips, masks=[MASK, MASK * 0])
    assert rows_seen(model, monkeypatch) == [tokens]


def test_results_at_the_padding_are_computed_unless_the_user_says(tmp_path, monkeypatch):
    model = from_pretrained(folder_of("bert", tmp_path))
    assert rows_seen(model, monkeypatch) == [5, 5]
    model.skip_padding = True
    for dtype in ("float32", "float64"):
        assert (model.astype(dtype)(IDS, MASK).numpy().any(2) == MASK).all()


def test_a_hook_sees_the_padded_batch(tmp_path):
    model, seen = from_pretrained(folder_of("bert-text", tmp_path)), []
    model.base.blocks[0].register_forward_post_hook(lambda layer, inputs, y: seen.append(y.shape))
    model(IDS, MASK)
    assert seen == [[5, 5, 8]]


def mix_in_forward(block):
    forward = block.mlp.forward
    block.mlp.forward = lambda x: forward(x.cumsum(1))


def mix_in_a_layer(block):
    block.mlp_dropout = dpt.nn.Softmax(1)


def drop_whole_positions(block):
    block.mlp_dropout = dpt.nn.Dropout(0.5, axis=[0, 1])


@pytest.mark.parametrize("alter", [mix_in_forward, mix_in_a_layer, drop_whole_positions])
def test_a_model_that_was_altered_to_use_its_axes_keeps_its_padding(alter, tmp_path):
    model = with_dropout("bert-text", tmp_path)
    alter(model.base.blocks[0])
    check(model)


@pytest.mark.parametrize("name", ["bert-text", "gpt2-text"])
@pytest.mark.parametrize("rows", [1, 5])
def test_with_positions_and_types_of_the_users_and_a_mask_of_floats(name, rows, tmp_path):
    model, found = with_dropout(name, tmp_path), []
    given = {"position_ids": IDS[:rows, ::-1] % 7}
    given |= {"token_type_ids": IDS[:rows] % 2} if name == "bert-text" else {}
    for model.skip_padding in (False, None):
        dpt.seed(5)
        found.append(model(IDS, np.float32(MASK), **given).numpy())
    assert_allclose(*found, 1e-4, 1e-5)


def test_with_adapters_and_recomputed_blocks(tmp_path, monkeypatch):
    model = dpt.models.add_lora(with_dropout("bert-text", tmp_path), 2, dropout=0.2)
    for weight in model.parameters():
        weight.set_value(weight + dpt.randn(weight.shape) / 9)
    model.gradient_checkpointing_enable()
    check(model, decorate=dpt.data_parallel, masks=[MASK, 1 - MASK, MASK * 0, MASK | 1])
    assert is_unaltered(model.base)
    model.gradient_checkpointing_disable()
    assert rows_seen(model, monkeypatch) == [16]


def test_a_step_whose_tokens_fill_the_pools_blocks():
    """Its calls are staged ahead, on blocks that are reused and outgrown before any is made."""
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 128, "vocab_size": 11}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 400}
    model, ids = dpt.models.from_config(config | heads), np.arange(800).reshape(8, 100) % 11
    run = differentiated(model)
    step = dpt.data_parallel(run)
    for longest in (12, 40, 100, 30):
        mask = np.int64(np.arange(100) < np.linspace(1, longest, 8)[:, None])
        model.skip_padding = False
        expected = run(ids, mask)
        model.skip_padding = True
        for found, truth in zip(step(ids, mask), expected, strict=True):
            assert (found - truth).abs().max() <= 1e-4 * truth.abs().max()


def test_under_auto_cast_and_for_second_derivatives(tmp_path):
    model, found = with_dropout("gpt2-text", tmp_path), []
    for model.skip_padding in (False, None):
        dpt.seed(5)
        with dpt.amp.auto_cast(dtype="bfloat16"):
            rounded = model(IDS, MASK)
        table = model.base.words.weight
        (first,) = dpt.grad(model(IDS, MASK).square().sum(), table, create_graph=True)
        found.append((rounded, *dpt.grad(first.square().sum(), table)))
    for truth, x, tolerance in zip(*found, (2**-5, 1e-4), strict=True):
        assert x.dtype == truth.dtype
        assert (x - truth).abs().max() <= tolerance * truth.abs().max()


WORKERS = """
import functools, pathlib, dpt
from tests.models.test_padding import MASK, check, with_dropout

root = pathlib.Path(str(dpt.distributed.get_rank()))
masks = [MASK, MASK * 0, MASK[::-1], MASK[:, 1:], MASK[:, 2:], MASK[:1]]
for name, skips, options in [
    ("roberta-text", None, {}),
    ("gpt2-text", None, {"micro_batches": 2}),
    ("llama", True, {}),
    ("distilbert-text", None, {"trace": False}),
]:
    decorate = functools.partial(dpt.data_parallel, **options)
    step = check(with_dropout(name, root / name), skips, decorate, masks)
    report = step.explain()
    assert report.count("all_gather") <= 1, report  # that of the result
"""


@pytest.mark.slow
def test_two_workers_keep_their_own_tokens(tmp_path):
    (tmp_path / "check.py").write_text(WORKERS)
    jobs.run(["check.py"], 2, cwd=tmp_path)
