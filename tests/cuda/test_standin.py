"""The stand-in for CuPy is itself checked: against the real one, and for what it claims."""

import importlib.util
import json
from pathlib import Path

import pytest

from tests import jobs
from tests.cuda.machines import STANDIN

HERE = Path(__file__).parent


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is not installed")
def test_names_constants_and_signatures_are_cupys():
    def signatures(given, env=None):
        job = jobs.run([HERE / "signatures.py"], way="cpu_num", env=env, input=given)
        return json.loads(job.stdout)

    described = signatures("", STANDIN.env())
    assert described["cupy.cuda.nccl:NcclCommunicator.allGather"][2][0] == "count"
    wrong = {
        "cupy:delete_everything": None,
        "cupy:nansum": [["a", False, False], ["initial", True, True]],
        "cupy:ndarray.ptp": [["out", False, True]],
        "cupy.cuda.nccl:NCCL_AVG": 0,
    }
    differences = signatures(json.dumps(described | wrong))
    assert [line.split()[0] for line in differences] == list(wrong), "\n".join(differences)


def test_it_refuses_and_exposes_what_it_claims(tmp_path):
    checks = sorted(HERE.glob("standin_checks/*.py"))
    program = ["-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", *checks]
    env = STANDIN.env(STANDIN_SOURCES=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    jobs.run(program, way="cpu_num", env=env)
