"""Runs each page's Python blocks as one script. The README has tests of its own."""

import re

import pytest

from tests import jobs, pages

PAGES = [*sorted((jobs.ROOT / "docs").glob("*.md")), jobs.ROOT / "CONTRIBUTING.md"]

IMPORTS = """
import numpy as np
import dpt
from dpt import nn
from dpt.nn import functional as F
"""
CLASSIFIER = """
model = nn.Linear(4, 3)
optimizer = dpt.optimizer.SGD(0.1, parameters=model.parameters())
images, labels = np.eye(4, dtype="float32"), np.array([0, 1, 2, 0])
"""

# What a page takes for granted. One that is not listed must import all that it uses.
BEFORE = {
    "architecture": """
from dpt.ir.op import REGISTRY
from dpt.ops.families import elementwise
del REGISTRY["sigmoid"]
""",
    "custom-ops": IMPORTS,
    "data": IMPORTS + "texts, dataset = ['ab', 'c'], dpt.dataset.mnist.test()",
    "equivalence": IMPORTS + "table = dpt.ones([10, 2])",
    "gpu": IMPORTS + CLASSIFIER + "npu_arrays = np",
    "steps": IMPORTS + CLASSIFIER,
    "vision": """
import os, PIL.Image
os.makedirs("pets/cat")
PIL.Image.new("L", (90, 70)).save("pets/cat/1.jpg")
""",
}

# Calls what a page only defines.
AFTER = {
    "check": "test_any_worker_count()",
    "checkpoints": """
Stream = type("Stream", (), {"__iter__": __iter__, "place": 1, "records": "abc"})
assert list(stream := Stream()) == ["b", "c"] and stream.place == 0
""",
    "custom-ops": "dpt.testing.check_grad(leaky, [np.array([-1.0, 2.0])], modes=['eager'])",
    "data": """
samples = [(np.array([1, 2]), 0), (np.array([3]), 1)]
assert padded(samples)[0].tolist() == [[1, 2], [3, 0]] and len(ragged(samples)[0]) == 2
assert flip(dataset[0], np.random.default_rng(0))[0].shape == (1, 28, 28)
with open("train.csv", "w") as file:
    file.write("0.5,1.5,1")
assert [field.tolist() for field in next(iter(loader))] == [[[0.5, 1.5]], [1]]
""",
    "equivalence": "assert bags.tolist() == [[3, 3], [0, 0], [1, 1]]",
    "gpu": "assert train_step(images, labels) > 0 and Npu(1).name == 'npu:1'",
    "op-testing": "TestTanh('test_output').debug(), TestTanh('test_gradient').debug()",
}

# Pages that make up data, on which workers must agree.
LAUNCHED = {"training"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if pages.script_of(page.read_text())],
    ids=lambda page: page.stem,
)
def test_the_examples_run(page, tmp_path):
    """A traceback's line numbers are the page's."""
    (tmp_path / "examples").symlink_to(jobs.ROOT / "examples")
    (tmp_path / "granted.py").write_text(BEFORE.get(page.stem, ""))
    script = f"from granted import *{pages.script_of(page.read_text())}{AFTER.get(page.stem, '')}"
    (tmp_path / "page.py").write_text(script)
    workers, way = (2, "shm") if page.stem in LAUNCHED else (1, "cpu_num")
    jobs.run(["page.py"], workers, way, cwd=tmp_path)


def test_only_a_block_with_a_reason_is_left_out():
    block = "```python\n{}\n```\n".format
    text = f"{block('a')}<!-- not run: needs a GPU -->\n{block('b')}<!-- not run -->\n{block('c')}"
    assert pages.script_of(text).splitlines() == ["", "a", *[""] * 7, "c"]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, jobs.ROOT / "README.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
