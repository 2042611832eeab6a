"""Reads from bytecode what a function does with its variables, such as `self.options["rate"]`."""

import dis
import enum
import functools
import types
from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeAlias


class Access(enum.IntEnum):
    """What code does at the end of a path. The highest one decides how a location is watched."""

    BUMP = 0
    """An augmented assignment, as in a count of calls."""
    SET = 1
    READ = 2


class Key(NamedTuple):
    """A constant subscript. The other links of a path are the names of attributes."""

    value: Hashable


Path: TypeAlias = tuple[str | Key, ...]


class Use(NamedTuple):
    scope: str
    """One of "global", "local" (closures too) and "module", or "" if the start is unknown."""
    variable: str
    path: Path
    access: Access


_SCOPES = {"GLOBAL": "global", "NAME": "global", "DEREF": "local", "FAST": "local"}
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_LOADS_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_FILLERS = ("EXTENDED_ARG", "PRECALL", "NOP")


@functools.lru_cache(maxsize=4096)
def uses_of(code: types.CodeType) -> tuple[Use, ...]:
    """Those of nested functions and comprehensions too. An unknown pattern counts as a read."""
    uses = list(_Reader(code).uses())
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for use in uses_of(inner):
                is_inners = use.scope == "local" and use.variable not in inner.co_freevars
                uses.append(use._replace(scope="") if is_inners else use)
    return tuple(dict.fromkeys(uses))


class _Reader:
    def __init__(self, code: types.CodeType) -> None:
        self._code = [i for i in dis.get_instructions(code) if i.opname not in _FILLERS]
        self._position = 0

    def uses(self) -> Iterator[Use]:
        while self._position < len(self._code):
            start, instruction = self._position, self._code[self._position]
            words = instruction.opname.split("_")
            is_bump_end = self._code[start - 1].opname == "SWAP" and (
                self._code[start - 2].opname == "BINARY_OP"
            )
            if instruction.opname in _LOADS_ATTRIBUTE or (
                instruction.opname == "STORE_ATTR" and not is_bump_end
            ):
                yield Use("", "", *self._path())
                continue
            self._position += 1
            if instruction.opname == "IMPORT_NAME":
                yield Use("module", instruction.argval, (), Access.READ)
            elif words[0] in ("LOAD", "STORE") and words[1] in _SCOPES:
                yield from self._variable(start, _SCOPES[words[1]], words)

    def _variable(self, start: int, scope: str, words: list[str]) -> Iterator[Use]:
        name = self._code[start].argval
        actions = [word for word in words if word in ("LOAD", "STORE")]
        if isinstance(name, tuple):  # two instructions in one
            yield Use(scope, name[0], (), Access.READ if actions[0] == "LOAD" else Access.SET)
            name = name[1]
        if actions[-1] == "STORE":
            yield Use(scope, name, (), Access.SET)
        elif self._is_bump(name):
            self._position += 3
            yield Use(scope, name, (), Access.BUMP)
        else:
            path, access = self._path()
            before = self._code[start - 1]
            if (before.opname, before.argval) == ("LOAD_GLOBAL", "len") and self._next("CALL"):
                path += ("__len__",)
            yield Use(scope, name, path, access)

    def _is_bump(self, name: str) -> bool:
        if not self._next(_LOADS_CONSTANT, "BINARY_OP", ("STORE_GLOBAL", "STORE_DEREF")):
            return False
        return bool(self._code[self._position + 2].argval == name)

    def _path(self) -> tuple[Path, Access]:
        path: Path = ()
        while True:
            link = self._code[self._position].argval
            if self._take(_LOADS_ATTRIBUTE):
                path += (link,)
            elif self._take(_LOADS_CONSTANT, "[]"):
                path += (Key(link),)
            elif self._take("STORE_ATTR"):
                return (*path, link), Access.SET
            elif self._take(_LOADS_CONSTANT, "STORE_SUBSCR"):
                return (*path, Key(link)), Access.SET
            elif self._take(_LOADS_CONSTANT, "COPY", "COPY", "[]"):
                return (*path, Key(link)), Access.BUMP
            elif self._take("COPY", "LOAD_ATTR"):
                return (*path, self._code[self._position - 1].argval), Access.BUMP
            else:
                return path, Access.READ

    def _next(self, *pattern: str | tuple[str, ...]) -> bool:
        coming = self._code[self._position : self._position + len(pattern)]
        return len(coming) == len(pattern) and all(
            _name(instruction) in ((names,) if isinstance(names, str) else names)
            for instruction, names in zip(coming, pattern, strict=True)
        )

    def _take(self, *pattern: str | tuple[str, ...]) -> bool:
        if found := self._next(*pattern):
            self._position += len(pattern)
        return found


def _name(instruction: dis.Instruction) -> str:
    if instruction.opname == "BINARY_SUBSCR" or (
        instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"
    ):
        return "[]"
    return instruction.opname
