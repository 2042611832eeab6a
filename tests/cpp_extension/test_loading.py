"""Building libraries, their cache, and opening them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import dpt
from dpt.cpp_extension import BuildError, get_include, load, load_library
from dpt.ir.op import REGISTRY
from tests import jobs

SOURCE = """
#include <dpt/extension.h>
#include <number.h>

DPT_OP(number, "(x) -> y").row_wise().forward([](dpt::Call call) {
    for (int i = 0; i < call.output("y").numel(); i++) call.output("y").data<double>()[i] = NUMBER;
});
"""
LOAD = "import dpt; assert dpt.cpp_extension.load('n', 'op.cc', 'b').number([0.0]).item() == 1"


class Project:
    """A source, its header, an empty cache, and a compiler that counts its builds."""

    def __init__(self, folder):
        self.folder, self.source, self.header = folder, folder / "op.cc", folder / "b/number.h"
        self.log, self.compiler = folder / "log", folder / "counting-c++"
        for name in "ab":
            (folder / name).mkdir(parents=True)
        self.source.write_text(SOURCE)
        self.header.write_text("#define NUMBER 1\n")
        self.log.touch()
        self.compiler.write_text(
            '#!/bin/sh\ncase " $* " in *" -shared "*)\n'
            f"echo >> '{self.log}'; eval \"$BEFORE_BUILD\";; esac\n"
            'exec c++ "$@" -O0\n'
        )
        self.compiler.chmod(0o755)

    @property
    def builds(self):
        return len(self.log.read_text())

    def load(self, **options):
        return load("numbers", [self.source], [self.folder / "a", self.folder / "b"], **options)

    def number(self, **options):
        return self.load(**options).number([0.0]).item()


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path / "my ops #1 $é")
    monkeypatch.setenv("CXX", f"'{project.compiler}'")
    monkeypatch.setenv("DPT_CACHE_DIR", str(tmp_path / "the cache"))
    return project


def test_content_decides_what_is_built_and_timestamps_do_not(project):
    first = project.load()
    for file in (project.source, project.header):
        os.utime(file, (1, 1))
    assert (project.number(), project.builds) == (1, 1)

    project.header.write_text("#define NUMBER 2\n")
    os.utime(project.header, (1, 1))
    assert (project.number(), project.builds) == (2, 2)
    assert first.number([0.0]).item() == 1

    project.header.write_text("#define NUMBER 1\n")
    assert (project.number(), project.builds) == (1, 2)
    assert REGISTRY["custom.number"] is first.number._definition._forward

    (project.folder / "a/number.h").write_text("#define NUMBER (3 + EXTRA)\n")
    with pytest.raises(BuildError, match="EXTRA"):
        project.load()
    assert project.number(extra_cxx_cflags=["-DEXTRA=4"]) == 7


def test_a_changed_source_reaches_steps_and_helpers(project, monkeypatch):
    monkeypatch.delenv("DPT_CACHE_DIR")
    monkeypatch.setenv("CPU_NUM", "3")
    library = project.folder / "libnumbers.so"

    def build_ahead(number):
        project.header.write_text(f"#define NUMBER {number}\n")
        paths = [f"-I{get_include()}", f"-I{project.header.parent}", project.source]
        subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", *paths, "-o", library], check=True)
        return load_library(library)

    ops, newer = build_ahead(5), build_ahead(6)
    library.unlink()
    step = dpt.data_parallel(lambda x: ops.number(x))
    assert step(np.zeros(3)).tolist() == [5, 5, 5]
    ops = newer
    assert step(np.zeros(3)).tolist() == [6, 6, 6]


@pytest.mark.slow
def test_four_workers_compile_once(project):
    (project.folder / "job.py").write_text(LOAD)
    jobs.run(["job.py"], 4, cwd=project.folder)
    assert project.builds == 1


def test_a_killed_builder_leaves_no_stale_lock(project, monkeypatch):
    """Its compiler lives on, as it would after the out-of-memory killer."""
    monkeypatch.chdir(project.folder)
    builder = subprocess.Popen(
        [sys.executable, "-c", LOAD],
        env={
            **os.environ,
            "PYTHONPATH": str(jobs.ROOT),
            "BEFORE_BUILD": "kill -9 $PPID; sleep 600",
        },
        start_new_session=True,
    )
    try:
        assert builder.wait() == -signal.SIGKILL
        assert load("n", "op.cc", "b").number([0.0]).item() == 1
        assert project.builds == 2
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(builder.pid, signal.SIGKILL)


def test_a_header_that_is_saved_during_the_build_does_not_poison_the_cache(project, monkeypatch):
    monkeypatch.setenv("BEFORE_BUILD", f"echo '#define NUMBER 2' > '{project.header}'")
    assert project.number() == 2
    monkeypatch.delenv("BEFORE_BUILD")
    project.header.write_text("#define NUMBER 1\n")
    assert project.number() == 1


@pytest.mark.slow
def test_a_damaged_cache_is_built_again(project, tmp_path):
    (project.folder / "job.py").write_text(LOAD)
    jobs.run(["job.py"], 1, "cpu_num", cwd=project.folder)
    for pattern, builds in [("*.so", 2), ("*.json", 2)]:
        (file,) = tmp_path.glob(f"the cache/kernels/{pattern}")
        os.truncate(file, file.stat().st_size // 3)
        jobs.run(["job.py"], 1, "cpu_num", cwd=project.folder)
        assert project.builds == builds

    (library,) = tmp_path.glob("the cache/kernels/*.so")
    os.truncate(library, library.stat().st_size // 3)
    with pytest.raises(ValueError, match="is truncated"):
        load_library(library)


def test_an_unusable_cache_costs_only_time(project, monkeypatch, capsys):
    monkeypatch.setenv("DPT_CACHE_DIR", str(project.source))
    assert project.number(verbose=True) == 1
    assert "-shared" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("int f() {\n return oops; }", BuildError, r"(?s)op\.cc:2:.*oops"),
        ('#include "lost.h"', BuildError, r"lost\.h"),
        ("int g(); int f() { return g(); }", BuildError, r"undefined.*g\(\)"),
        ("int f() { return 1; }", ValueError, "none of its sources includes"),
        ("#include <dpt/extension.h>", ValueError, "Declare one with DPT_OP"),
        (
            'extern "C" [[gnu::visibility("default")]] int dpt_abi_version() { return 9; }',
            ValueError,
            "version 9",
        ),
    ],
)
def test_bad_sources(project, source, error, message):
    project.source.write_text(source)
    with pytest.raises(error, match=message):
        project.load()


def test_bad_arguments(project, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"no source file .*lost\.cc"):
        load("n", ["lost.cc"])
    with pytest.raises(FileNotFoundError, match="lost is not a folder"):
        load("n", [project.source], ["lost"])
    with pytest.raises(ValueError, match="Headers need not be listed"):
        load("n", [project.source, project.header])
    with pytest.raises(ValueError, match="at least one source"):
        load("n", [])
    with pytest.raises(FileNotFoundError, match=r"lost\.so"):
        load_library("lost.so")
    with pytest.raises(OSError, match=r"op\.cc"):
        load_library(project.source)
    monkeypatch.setenv("CUDACXX", "sh")
    with pytest.raises(ValueError, match=r"nvcc would misread the \$"):
        load("n", [shutil.copy(project.source, project.folder / "op.cu")])
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"no C\+\+ compiler named 'no-such-compiler'"):
        project.load()
