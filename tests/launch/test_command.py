import json
import os
import socket
import sys
from pathlib import Path

import pytest

import dpt
from collectives import cores
from launch import mpiexec
from launch.cli import main as command
from tests import jobs

AWKWARD = ["-n", "5", "-m", "x", "--backend", "y", "--", "two words", "", ":", "$HOME", "*", "-h"]


@pytest.fixture
def parse(script, monkeypatch):
    """The program, worker count and backend that a command line asks for."""
    script("")
    monkeypatch.delenv("DPT_BACKEND", raising=False)
    monkeypatch.setattr(cores, "usable_cores", lambda: 6)

    def parse(*arguments):
        asked = []
        monkeypatch.setattr(
            command, "run_job", lambda p: asked.extend([p.program, p.workers, p.backend])
        )
        with pytest.raises(SystemExit) as ending:
            command.main(arguments)
        assert ending.value.code == (None if asked else 2)
        return tuple(asked)

    return parse


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_the_program_runs_as_under_python(program, backend, script):
    script("""
import json, __main__
print(json.dumps([sys.argv, sys.path[0], __name__, __file__, __main__.__file__]))
""")
    alone = jobs.run([*program, *AWKWARD], way="cpu_num", env={"DPT_RANK": "0"}).stdout
    assert json.loads(alone)[0][1:] == AWKWARD
    job = jobs.run([*program, *AWKWARD], 2, backend)
    assert sorted(job.stdout.splitlines(True)) == [alone, f"[rank 1] {alone}"]
    assert job.stderr == ""


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
@pytest.mark.parametrize("arguments", [[], ["--"], ["--", "-n"], ["-m"], ["-n3"], ["--back"]])
def test_everything_after_the_program_is_its_own(program, arguments, parse):
    assert parse("-n", "2", *program, *arguments) == ([*program, *arguments], 2, "shm")


@pytest.mark.parametrize(
    ("cpu_num", "flags", "workers"),
    [("3", [], 3), (" 2 ", [], 2), ("", [], 6), ("3", ["-n", "4"], 4), ("abc", ["-n4"], 4)],
)
def test_cpu_num_is_the_default_count(cpu_num, flags, workers, parse, monkeypatch):
    monkeypatch.setenv("CPU_NUM", cpu_num)
    assert parse(*flags, "program.py")[1] == workers


@pytest.mark.parametrize("count", ["0", "abc", "-1", "1.5", "99999"])
def test_bad_counts(count, parse, monkeypatch, capsys):
    assert not parse("-n", count, "program.py")
    assert f"-n must be a whole number of workers from 1 to 1024, not {count!r}" in (
        capsys.readouterr().err
    )
    monkeypatch.setenv("CPU_NUM", count)
    assert not parse("program.py")
    assert "CPU_NUM must be a whole number" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["missing.py"], "no script 'missing.py'"),
        (["python", "program.py"], "leave out 'python'"),
        ([sys.executable, "program.py"], "leave out"),
        (["train.ipynb"], "a notebook is not a script"),
        (["-np", "2", "program.py"], "there is no -np; pass -n"),
        (["-n", "program.py"], "-n must be a whole number"),
        (["--backend", "pigeon", "program.py"], "'pigeon'"),
        (["--timeout", "soon", "program.py"], "--timeout must be a positive number of seconds"),
        (["--grace-period", "nan", "program.py"], "--grace-period must be a positive number"),
        (["--max-restarts", "-1", "program.py"], "--max-restarts must be at least 0"),
        (["--min-workers", "2", "program.py"], "--min-workers needs --hosts or --hostfile"),
        (["--hosts", "a", "--min-workers", "0", "program.py"], "--min-workers must be a whole"),
    ],
)
def test_bad_command_lines(arguments, message, parse, capsys):
    assert not parse(*arguments)
    assert message in capsys.readouterr().err


def test_the_default_backend(parse, monkeypatch, capsys):
    monkeypatch.setenv("DPT_BACKEND", "mpi")
    assert parse("program.py")[2] == "mpi"
    assert parse("--backend", "shm", "program.py")[2] == "shm"
    monkeypatch.setenv("DPT_BACKEND", "pigeon")
    assert not parse("program.py")
    assert "DPT_BACKEND must be one of shm, mpi" in capsys.readouterr().err


def test_a_missing_mpiexec_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(Path(tmp_path, "python")))
    with pytest.raises(mpiexec.LaunchError, match="pip install mpich"):
        mpiexec.find_mpiexec()


def test_a_job_inside_a_job_is_its_own(script):
    program = script("import collectives; print(collectives.init())")
    outer = {"DPT_SHM_ADDRESS": os.devnull, "DPT_RANK": "0", "DPT_WORLD_SIZE": "5"}
    job = jobs.run([program], 2, "mpi", env=outer)
    assert "[rank 1] Communicator(backend='mpi', rank=1, size=2)" in job.stdout


def test_workers_get_torchruns_variables(script, backend):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "DPT_DEVICE", "DPT_TIMEOUT"]
    program = script(f"print(*map(os.environ.get, {names}))")
    job = jobs.run(["--timeout", 90, program], 2, backend, env=dict.fromkeys(names[:4], "9"))
    assert sorted(job.stdout.splitlines()) == ["0 0 2 2 cpu 90.0", "[rank 1] 1 1 2 2 cpu 90.0"]


@pytest.mark.parametrize("flag", ["--nproc-per-node", "--nproc_per_node"])
def test_torchruns_spelling_of_the_count(flag, parse):
    assert parse(f"{flag}=3", "program.py")[1] == 3


def test_a_dry_run_prints_the_job_spec_and_starts_nothing(script):
    program = script("open('ran', 'w')")
    options = ["--dry-run", "--log-dir", "logs", "--timeout", 600, program, "two words"]
    lines = jobs.run(options, 2, env={"OMP_NUM_THREADS": "3"}).stdout.splitlines()
    host = socket.gethostname()
    assert lines[0] == "program   python program.py 'two words'"
    assert f"host      {host}, usable cores: {cores.usable_cores()}" in lines
    assert "timeout   600 s" in lines
    assert lines[-2:] == [f"rank {rank}    {host}, cpu, threads: 3" for rank in range(2)]
    assert os.listdir() == ["program.py"]


def test_version():
    assert jobs.run(["--version"]).stdout == f"dpt-launch {dpt.__version__}\n"
