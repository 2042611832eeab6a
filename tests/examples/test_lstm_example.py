import re

import pytest

from tests import jobs

EXAMPLE = jobs.ROOT / "examples" / "lstm.py"
HASHING = f"""
import hashlib, runpy
state = runpy.run_path({str(EXAMPLE)!r})["model"].state_dict()
print(hashlib.sha256(b"".join(x.numpy().tobytes() for x in state.values())).hexdigest())
"""


@pytest.fixture
def options(tmp_path):
    (data := tmp_path / "text.txt").write_text("zoë saw 9 cats\n" * 20, "utf-8")
    return ["--data", data, "--width", 16, "--steps", 100, "--sample-length", 60]


@pytest.mark.slow
def test_it_learns_to_write_the_text_with_one_hash_in_bitwise_mode(options, tmp_path):
    (script := tmp_path / "hashing.py").write_text(HASHING)
    (output,) = {
        jobs.run([script, *options], workers, "cpu_num", {"DPT_BITWISE_SHARDS": "3"}).stdout
        for workers in (1, 2, 3)
    }
    assert float(re.search(r"loss ([\d.]+)", output)[1]) < 0.6  # 2.4 for a guess
    assert output.count("cats") > 4  # which the prompt has
    assert re.search(r"\n[0-9a-f]{64}\n", output)


def test_it_passes_the_check(options):
    job = jobs.run(["--check", "--check-steps", 3, EXAMPLE, *options], 2)
    assert "PASSED" in job.stdout + job.stderr
