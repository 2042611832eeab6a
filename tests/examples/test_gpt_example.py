import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests import jobs

EXAMPLE = jobs.ROOT / "examples" / "gpt.py"
LINE = "zoë saw 9 cats\n"
SMALL = ["--blocks", 1, "--width", 16, "--steps", 100, "--save-every", 80, "--sample-length", 40]


def run(data, *options, workers=1, check=True):
    """In bitwise mode. Checkpoints go beside the data."""
    program, variables = [EXAMPLE, "--data", data, *SMALL, *options], {"DPT_BITWISE_SHARDS": "2"}
    way = "shm" if workers > 1 else "cpu_num"
    return jobs.run(program, workers, way, variables, check, cwd=data.parent)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    data = tmp_path_factory.mktemp("gpt") / "text.txt"
    data.write_text(LINE * 20, "utf-8")
    return data, run(data)


def test_it_learns_to_write_the_text(trained):
    job = trained[1]
    assert re.findall(r"step (\d+): loss", job.stdout) == ["80", "100"]
    assert float(re.findall(r"loss ([\d.]+)", job.stdout)[-1]) < 0.6  # 2.4 for a guess
    assert "cats" in job.stdout
    assert job.stderr == ""


@pytest.mark.slow
def test_two_workers_resume_to_the_same_bits_from_a_file_saved_on_windows(trained, tmp_path):
    data, job = trained
    first, last = sorted(data.with_name("gpt-text").glob("*.safetensors"))
    (tmp_path / "gpt-text").mkdir()
    shutil.copy(first, tmp_path / "gpt-text")
    (tmp_path / "text.txt").write_text(LINE * 20, "utf-8-sig", newline="\r\n")
    resumed = run(tmp_path / "text.txt", workers=2)
    assert resumed.stdout.splitlines() == ["Resuming after step 80", *job.stdout.splitlines()[1:]]
    ours, theirs = (
        load_file(folder / last.name) for folder in (tmp_path / "gpt-text", last.parent)
    )
    np.testing.assert_equal(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "way"), [(1, "cpu_num"), (2, "shm")])
def test_it_reads_and_prints_any_character_in_an_ascii_locale(trained, workers, way):
    program = [EXAMPLE, "--data", trained[0], *SMALL, "--prompt", "zoë"]
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    job = jobs.run(program, workers, way, ascii_only, cwd=trained[0].parent, encoding="utf-8")
    assert job.stdout.splitlines()[1].startswith("zoë")


@pytest.mark.slow
def test_it_passes_the_check(trained):
    program = ["--check", "--check-steps", 3, EXAMPLE, "--data", trained[0], *SMALL]
    assert "PASSED" in jobs.run(program, 2, cwd=trained[0].parent).stdout


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ((LINE * 20).encode("utf-16"), [], "Name the file's encoding with --encoding"),
        (LINE.encode(), [], "has 15 characters; it needs more than 64"),
        (LINE.encode() * 20, ["--prompt", "dog"], "the prompt has ['d', 'g']"),
        (LINE.upper().encode() * 20, [], "holds a model of another text"),
    ],
    ids=["encoding", "length", "prompt", "other text"],
)
def test_bad_input_gives_a_plain_error(trained, tmp_path, content, options, message):
    (tmp_path / "other.txt").write_bytes(content)
    folder = trained[0].with_name("gpt-text")
    job = run(tmp_path / "other.txt", "--checkpoints", folder, *options, check=False)
    assert job.returncode and message in job.stderr and "Traceback" not in job.stderr
