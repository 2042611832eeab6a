"""A sentence encoder that somebody else exported."""

import numpy as np
import pytest

import dpt
from dpt import nn
from tests import jobs
from tests.onnx_import.graphs import run_in_onnxruntime

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def test_padded_batches_give_onnxruntimes_results(path):
    model, generator = dpt.onnx.load(path), np.random.default_rng(0)
    assert sum(x.size for x in model.parameters()) == 22_565_376  # the original, less its pooler
    assert sum(isinstance(x, nn.Linear) for x in model.sublayers()) == 36
    for batch, length in (1, 1), (3, 7), (2, 40):
        mask = (np.arange(length) < np.linspace(length, 1, batch)[:, None]).astype("int64")
        inputs = generator.integers(1000, 30000, mask.shape) * mask, mask, 0 * mask
        (expected,) = run_in_onnxruntime(path, *inputs)
        assert np.abs(model(*inputs).numpy() - expected).max() < 1e-5 * np.abs(expected).max()


def test_two_workers_fine_tune_it_with_no_gather_and_pass_the_check(path):
    program = ["tests/onnx_import/minilm_job.py", path]
    jobs.run(program, 2, cwd=jobs.ROOT, timeout=280)
    jobs.run(["--check", "--check-steps", "2", *program], 2, cwd=jobs.ROOT, timeout=280)
