"""The stand-in for CuPy is itself checked, for what it claims."""

from tests import jobs
from tests.cuda.machines import HERE, STANDIN


def test_it_refuses_and_exposes_what_it_claims():
    checks = sorted(HERE.glob("standin_checks/*.py"))
    program = ["-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", *checks]
    jobs.run(program, way="cpu_num", env=STANDIN.env(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1))
