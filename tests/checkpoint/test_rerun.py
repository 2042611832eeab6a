"""A program may be started again only if its command line would run it again."""

import os
import subprocess
import sys

import pytest

from tests import jobs

SCRIPT = """
import multiprocessing, os, runpy
can_rerun = runpy.run_path(os.environ["RERUN"])["can_rerun"]
os.chdir("/")
print(can_rerun(), flush=True)
child = multiprocessing.get_context("fork").Process(target=lambda: print(can_rerun()))
child.start()
"""
AS_A_NOTEBOOK_DOES = "import runpy, os; runpy.run_path(os.path.abspath('train.py'), {}, '__main__')"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-u", "train.py", "--epochs", "3"], True),
        (["-m", "train"], True),
        (["-"], False),
        (["-c", AS_A_NOTEBOOK_DOES], False),
    ],
)
def test_only_a_script_or_a_module_is_started_again(tmp_path, arguments, expected):
    (tmp_path / "train.py").write_text(SCRIPT)
    source = jobs.ROOT / "dpt/runtime/workers/rerun.py"  # all of dpt is slow to import
    variables = {"PYTHONPATH": str(jobs.ROOT), "DPT_MAX_RESTARTS": "1", "RERUN": str(source)}
    options = {"input": SCRIPT, "text": True, "cwd": tmp_path, "env": os.environ | variables}
    output = subprocess.check_output([sys.executable, *arguments], **options)
    assert output.split() == [str(expected), "False"]
