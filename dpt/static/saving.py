"""Saves the part of a program that inference needs, and loads it again."""

import os
from collections.abc import Sequence
from typing import Any

from dpt.static.compiled import CompiledProgram
from dpt.static.executor import Executor
from dpt.static.program import Program, default_main_program
from dpt.tensor.tensor import Tensor


def save_inference_model(
    path_prefix: str | os.PathLike[str],
    feed_vars: Tensor | Sequence[Tensor],
    fetch_vars: Tensor | Sequence[Tensor],
    executor: Executor,
    *,
    program: Program | CompiledProgram | None = None,
) -> None:
    """Write what computes `fetch_vars` from `feed_vars`, with the current scope's weights.

    A feed may be any variable. Dropout and batch norm infer, as in `clone(for_test=True)`.
    """
    from dpt.static.models import files, writer

    _check(executor)
    source = program._program if isinstance(program, CompiledProgram) else program
    if not isinstance(source := source or default_main_program(), Program):
        raise TypeError(f"program must be a Program, not {type(program).__name__}.")
    fetches: dict[str, Tensor] = {}
    for variable in _variables("fetch_vars", fetch_vars):
        name = variable.name
        while name in fetches:
            name += "'"
        fetches[name] = variable
    saved = writer.saved_form(source._recorder, _variables("feed_vars", feed_vars), fetches)
    files.save(saved, files.Paths.of(path_prefix))


def load_inference_model(
    path_prefix: str | os.PathLike[str], executor: Executor, *, memory_limit: int | None = None
) -> list[Any]:
    """Read a saved model: its program, the names of its feeds, and its fetches.

    No scope is changed. A run is refused if its values, weights aside, would need over
    `memory_limit` bytes at once.
    """
    from dpt.static.models import files, format

    _check(executor)
    limit = format.MEMORY_LIMIT if memory_limit is None else memory_limit
    program, outputs = files.load(files.Paths.of(path_prefix), limit)
    return [program, list(program._recorder.feeds), list(outputs.values())]


def _check(executor: object) -> None:
    if not isinstance(executor, Executor):
        raise TypeError(f"executor must be a dpt.static.Executor, not {type(executor).__name__}.")


def _variables(argument: str, given: object) -> list[Tensor]:
    variables: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for variable in variables:
        if not isinstance(variable, Tensor):
            raise TypeError(
                f"{argument} takes variables, not {type(variable).__name__}. To find one by name, "
                "use program.block(0).var(name)."
            )
    return variables
