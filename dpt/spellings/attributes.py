"""Explains a missing name, such as `nn.Module` or `x.view`. It stays missing for `hasattr`."""

import dis
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NoReturn

from dpt.spellings.table import ATTRIBUTES, each_spelling, sentence

_SEARCHED = ("dpt", "dpt.nn", "dpt.nn.functional", "dpt.linalg", "dpt.io", "dpt.static")
_IMPORT_FROM = dis.opmap["IMPORT_FROM"]
_LOAD_METHOD = dis.opmap["LOAD_METHOD" if sys.version_info < (3, 12) else "LOAD_ATTR"]


def remedies_for(owner: str) -> dict[str, str]:
    return each_spelling(ATTRIBUTES.get(owner, {}))


class Missing:
    """Stands in a class for a name that it lacks. A `__getattr__` would slow down every lookup."""

    def __init__(self, owner: type, name: str, remedy: str) -> None:
        self._owner, self._name = owner, name
        self.__doc__ = sentence(remedy)

    def __get__(self, instance: object, cls: type) -> Any:
        later_bases = cls.__mro__[cls.__mro__.index(self._owner) + 1 :]
        if any(self._name in vars(base) for base in later_bases):  # as a user's mix-in may have it
            return getattr(super(self._owner, cls if instance is None else instance), self._name)
        raise AttributeError(
            f"{cls.__name__!r} object has no attribute {self._name!r}. {self.__doc__}"
        )


def explain_in_class(cls: Any, remedies: dict[str, str]) -> None:
    for name, remedy in remedies.items():
        if not hasattr(cls, name):
            setattr(cls, name, Missing(cls, name, remedy))
    cls.__dir__ = _names_that_exist


def _names_that_exist(instance: object) -> list[str]:
    members: dict[str, object] = {}
    for owner in (*reversed(type(instance).__mro__), instance):
        members |= vars(owner)
    return [name for name, member in members.items() if not isinstance(member, Missing)]


def explain_in_module(module: ModuleType) -> None:
    """A `__getattr__` of its own is still asked first."""
    own: Callable[[str], object] | None = vars(module).get("__getattr__")

    def find(name: str) -> object:
        message = f"module {module.__name__!r} has no attribute {name!r}"
        try:
            if own:
                return own(name)
            raise AttributeError(message)
        except AttributeError:
            if not (remedy := remedies_for(module.__name__).get(name) or _namesake(module, name)):
                raise
        # `from module import name` would put a message of its own in an AttributeError's place.
        is_import = _instruction(sys._getframe(1))[0] == _IMPORT_FROM
        raise (ImportError if is_import else AttributeError)(f"{message}. {sentence(remedy)}")

    vars(module)["__getattr__"] = find


def _namesake(module: ModuleType, name: str) -> str | None:
    """A public name that differs only in its case, its underscores or its module."""
    wanted = _bare(name)
    for home in () if name.startswith("_") else (module.__name__, *_SEARCHED):
        names = vars(sys.modules[home]).get("__all__", ())
        if alike := [ours for ours in names if _bare(ours) == wanted]:
            same_kind = [ours for ours in alike if ours[0] == name[0]]
            if same_kind or home == module.__name__:
                found = (same_kind or alike)[0]
                is_pure = name.endswith("_") and not found.endswith("_")
                return f"{'the result of ' * is_pure}`{home}.{found}`"
    return None


def _bare(name: str) -> str:
    return name.lower().replace("_", "")


class CalledModule(ModuleType):
    """A module whose name is a function's elsewhere, as with `dpt.tensor`."""

    def __call__(self, *given: object, **named: object) -> NoReturn:
        parent, _, name = self.__name__.rpartition(".")
        raise TypeError(f"{self.__name__} cannot be called. {sentence(remedies_for(parent)[name])}")


def refuse_call(owner: str, name: str) -> None:
    """For the getter of a property that is a method elsewhere, as with `x.size(0)`."""
    opcode, argument = _instruction(sys._getframe(2))
    if opcode == _LOAD_METHOD and (sys.version_info < (3, 12) or argument & 1):
        raise TypeError(f"{name!r} cannot be called. {sentence(remedies_for(owner)[name])}")


def _instruction(frame: FrameType) -> bytes:
    return frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
