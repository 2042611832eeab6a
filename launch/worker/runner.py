"""The runner of a worker's program under the mpi backend: as `python`, but it sees the ending.

An MPI rank waits at exit for its peers. A failing one must not, but exit handlers are not told
the status. NumPy is not imported here, so that the program can still configure it.
"""

import atexit
import os
import pkgutil
import runpy
import sys
import types


def run_program(program: list[str]) -> None:
    if program[0] == "-m":
        sys.argv[:] = program[1:]
        _search_first(os.getcwd())
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
        return
    sys.argv[:] = program
    path = os.path.abspath(program[0])
    if pkgutil.get_importer(path):  # a folder or a zip file
        runpy.run_path(path, run_name="__main__")
        return
    # runpy would leave __file__ relative, and withdraw __main__ before exit handlers run.
    _search_first(os.path.dirname(os.path.realpath(path)))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = path
    with open(path, "rb") as script:
        code = compile(script.read(), path, "exec")
    exec(code, vars(module))


def _search_first(folder: str) -> None:
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, folder)


def main() -> None:
    worker, has_failed = os.getpid(), False
    try:
        run_program(sys.argv[1:])
    except BaseException as error:
        has_failed = not isinstance(error, SystemExit) or error.code not in (None, 0)
        raise
    finally:
        if has_failed and (mpi := sys.modules.get("collectives.mpi.group")):
            mpi.mark_failing()
        elif not has_failed and os.getpid() == worker:
            import dpt_launch  # noqa: F401 (it names a module that hides collectives)
            from collectives.world import connect_to_leave

            atexit.register(connect_to_leave)  # once the program's threads have ended too


if __name__ == "__main__":
    main()
