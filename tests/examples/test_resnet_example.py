import re

import pytest

from tests import jobs

EXAMPLE = jobs.ROOT / "examples" / "resnet.py"
HASHING = f"""
import hashlib, runpy
state = runpy.run_path({str(EXAMPLE)!r})["model"].state_dict()
print(hashlib.sha256(b"".join(x.numpy().tobytes() for x in state.values())).hexdigest())
"""


@pytest.mark.slow
def test_it_learns_the_bundled_sample_with_one_hash_in_bitwise_mode(tmp_path):
    (script := tmp_path / "hashing.py").write_text(HASHING)
    alone, together = (
        jobs.run([script, "--epochs", 1], workers, "cpu_num", {"DPT_BITWISE_SHARDS": "2"}).stdout
        for workers in (1, 2)
    )
    assert alone == together
    assert float(re.search(r"test accuracy ([\d.]+)%\n[0-9a-f]{64}\n", alone)[1]) >= 90


@pytest.mark.slow
def test_it_passes_the_check():
    job = jobs.run(["--check", "--check-steps", 5, EXAMPLE], 2)
    assert "PASSED" in job.stdout + job.stderr
