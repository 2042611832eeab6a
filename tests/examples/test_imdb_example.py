import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import jobs
from tests.dataset.review_files import write_archive
from tests.examples.output import is_only_progress
from tests.examples.test_mnist_example import results

EXAMPLE = jobs.ROOT / "examples" / "imdb_bow.py"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """On reviews of filler words, with a few that give the class away."""
    rng, files = np.random.default_rng(0), {}
    for split, count in (("train", 161), ("test", 50)):
        for kind in ("pos", "neg"):
            for number in range(count):
                words = [f"word{n}" for n in rng.integers(0, 50, rng.integers(0, 20))]
                words += [f"{kind}{n}" for n in rng.integers(0, 5, 2)]
                files[f"aclImdb/{split}/{kind}/{number}_5.txt"] = " ".join(words).encode()
    archive = write_archive(tmp_path_factory.mktemp("imdb") / "reviews.tar.gz", files)
    return [EXAMPLE, "--data", archive, "--epochs", 3]


@pytest.fixture(scope="module")
def alone(program):
    return jobs.run(program, 1, "cpu_num", env={"CPU_NUM": ""})


def test_it_learns(alone):
    assert alone.stdout.startswith("Data: 322 reviews to train and 100 to test, 61 words")
    assert len(results(alone.stdout)) == 3
    assert results(alone.stdout)[-1, 1] >= 95
    assert is_only_progress(alone.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "way"), [(3, "shm"), (2, "cpu_num")])
def test_several_workers_print_the_same(program, alone, workers, way):
    job = jobs.run(program, workers, way)
    assert re.sub(r"loss [\d.]+", "", job.stdout) == re.sub(r"loss [\d.]+", "", alone.stdout)
    # Sums in another order may round to the neighbouring last digit.
    assert_allclose(results(job.stdout), results(alone.stdout), rtol=0, atol=1.01e-4)
    assert is_only_progress(job.stderr)


def test_a_wrong_path_gives_a_plain_error(tmp_path):
    job = jobs.run([EXAMPLE, "--data", tmp_path], 1, "cpu_num", check=False)
    assert job.returncode and "has no aclImdb" in job.stderr and "Traceback" not in job.stderr
