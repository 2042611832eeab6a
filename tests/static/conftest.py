import pytest

import dpt


@pytest.fixture(autouse=True)
def static_mode(fresh_state):
    dpt.enable_static()


@pytest.fixture(params=["plain", "compiled", "two workers"])
def runner(request, monkeypatch):
    """Makes a function like Executor.run for a program, in each of the ways that it can run."""
    if request.param == "two workers":
        monkeypatch.setenv("CPU_NUM", "2")

    def make(program=None):
        program = program or dpt.static.default_main_program()
        if request.param != "plain":
            program = dpt.static.CompiledProgram(program).with_data_parallel()
        return lambda *args, **options: dpt.static.Executor().run(program, *args, **options)

    return make


@pytest.fixture
def start():
    return lambda: dpt.static.Executor().run(dpt.static.default_startup_program())
