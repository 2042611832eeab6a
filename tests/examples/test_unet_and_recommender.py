import re

import pytest

from tests import jobs

EXAMPLES = jobs.ROOT / "examples"
HASHING = """
import hashlib, runpy, dpt
parameters = runpy.run_path({!r})["model"].parameters()
if dpt.distributed.get_rank() == 0:
    print(hashlib.sha256(b"".join(x.numpy().tobytes() for x in parameters)).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "epochs", "figure", "least"),
    [("unet", 2, r"([\d.]+) dB after", 14), ("recommender", 1, r"AUC ([\d.]+)", 0.7)],
)
def test_it_learns_with_one_hash_in_bitwise_mode(tmp_path, name, epochs, figure, least):
    (script := tmp_path / "hashing.py").write_text(HASHING.format(str(EXAMPLES / f"{name}.py")))
    alone, together = (
        jobs.run([script, "--epochs", epochs], workers, way, {"DPT_BITWISE_SHARDS": "3"}).stdout
        for workers, way in [(1, "cpu_num"), (3, "shm")]
    )
    assert alone == together
    assert float(re.search(figure + r"\n[0-9a-f]{64}\n", alone)[1]) > least


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unet", "recommender"])
def test_it_passes_the_check(name):
    job = jobs.run(["--check", "--check-steps", 3, EXAMPLES / f"{name}.py"], 2)
    assert "PASSED" in job.stdout + job.stderr
