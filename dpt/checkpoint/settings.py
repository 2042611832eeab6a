"""What a script may change in mid-run and no state dict holds, such as which layers are frozen.

A checkpoint has each setting twice: as its run started, and as it was at the save. That tells a
change in mid-run, which a resumed run needs, from a change to the script, which must be kept.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dpt.checkpoint.messages import warn
from dpt.checkpoint.names import Name, Names, shown
from dpt.checkpoint.parts import Parts
from dpt.distributed import get_rank
from dpt.nn.layer import Layer
from dpt.optimizer.matching import checksum
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.scheduler import LRScheduler
from dpt.tensor.scope import Scoped
from dpt.tensor.tensor import Parameter, Tensor

Key: TypeAlias = tuple[Name, str]
"""A setting's owner, and its name there."""

_MODE = "training"
_LISTED = 4


class Setting(NamedTuple):
    value: object
    set: Callable[[Any], None] | None
    """None for a number of the user's own class, which may describe what is not saved."""


class Settings:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._modes_in_loop: dict[Name, object] = {}
        self._restored: dict[Key, object] = {}
        self._trained: dict[Tensor, int | None] = {}
        """The checksums of what the restored run was training, until this one has gone on."""
        self.note_start()

    def note_start(self) -> None:
        self._first = {key: x.value for key, x in self._current(self._parts.names()).items()}

    def note_modes(self) -> None:
        """Call this while training. At a save, the layers may be in the modes of validation."""
        self._modes_in_loop = {name: layer.training for name, layer in self._layers()}

    def warn_if_undone(self, is_first_iteration: bool) -> None:
        """Set-up code that follows `restore()` may put back what the run started with."""
        if not (self._restored or self._trained):
            return
        names = self._parts.names()
        undone = [
            (names.of[x], "stop_gradient")
            for x, earlier in self._trained.items()
            if x in names.of and x.stop_gradient and checksum(x) == earlier
        ]
        if is_first_iteration:  # any later, a change is more likely the run's next
            current = self._current(names).items()
            undone += [k for k, x in current if _differ(self._restored.get(k, x.value), x.value)]
        self._restored, self._trained = {}, {}
        if labels := [_label(key) for key in dict.fromkeys(undone)]:
            warn(
                f"Since restore(), the script has changed {_listed(labels)}. If that is how it "
                "sets up a new run, do it before restore(), or the saved run's change is lost."
            )

    def state(self) -> dict[str, Any]:
        values = {key: x.value for key, x in self._current(self._parts.names()).items()}
        for part, model in self._parts.of(Layer).items():
            root = part, ""
            if not model.training and self._modes_in_loop.get(root, self._first[root, _MODE]):
                for key in [key for key in values if key[0][0] == part and key[1] == _MODE]:
                    values[key] = self._modes_in_loop.get(key[0], self._first.get(key, True))
        first = {key: x for key, x in self._first.items() if _differ(values.get(key, x), x)}
        modes = (owner for owner, name in first if name == _MODE)
        in_loop = [x for x in modes if self._modes_in_loop.get(x) == values[x, _MODE]]
        return {"values": _by_owner(values), "first": _by_owner(first), "in_loop": in_loop}

    def restore(
        self,
        state: Mapping[str, Any],
        names: Names,
        weights: Mapping[Tensor, int | None],
        is_resuming: bool,
    ) -> None:
        """Unless `is_resuming`, the run goes back from later on, and its own settings stand.

        `weights` has the checksums of the parameters as they were restored.
        """
        self._restored, self._trained = {}, {}
        if "settings" not in state:
            _warn_if_frozen_again(names)
            return
        current, saved = self._current(names), state["settings"]
        values = _by_key(saved["values"], names)
        first = values | _by_key(saved["first"], names)
        restored, kept = [], []
        for key, (own, setter) in current.items():
            if not _differ(value := values.get(key, own), own):
                continue
            if setter is None and not _differ(value, first[key]):
                continue
            if key[1] == _MODE:
                root = (key[0][0], ""), _MODE
                if first[root] and not current[root].value:  # the script is evaluating
                    continue
                setter = setter if key[0] in saved["in_loop"] else None
            if setter and is_resuming and own == first[key] and _is_number(own, value):
                setter(value)
                restored.append(f"{_label(key)} = {value}")
                self._restored[key] = value
            else:
                kept.append(f"{_label(key)} was {value} and is {own}")
        if is_resuming:
            self.note_modes()
            self._trained = {x: weights.get(x) for x in names.of if x._had_grad and x.requires_grad}
        if restored and get_rank() == 0:
            message = f"dpt: restored what the saved run had changed: {_listed(restored)}"
            print(message, file=sys.stderr, flush=True)
        if kept:
            warn(
                f"The script's settings differ from the checkpoint's, and stay: {_listed(kept)}. "
                "To go on as the saved run would have, set them as they were."
            )

    def _layers(self) -> Iterator[tuple[Name, Layer]]:
        for part, model in self._parts.of(Layer).items():
            least = {id(x): (path, x) for path, x in sorted(model._walk("", ()), reverse=True)}
            yield from (((part, path), x) for path, x in reversed(least.values()))

    def _current(self, names: Names) -> dict[Key, Setting]:
        """A static program's parameters have none, since theirs are built into its ops."""
        eager = {x: name for x, name in names.of.items() if not isinstance(x._data, Scoped)}
        found = {(name, n): s for x, name in eager.items() for n, s in _of_parameter(x)}
        for owner, layer in self._layers():
            found |= {(owner, name): x for name, x in _numbers(layer)}
            found[owner, _MODE] = _attribute(layer, _MODE)
        for part, schedule in self._parts.of(LRScheduler).items():
            found |= {((part, ""), name): x for name, x in _numbers(schedule)}
        for part, optimizer in self._parts.of(Optimizer).items():
            found |= {((part, "schedule"), name): x for name, x in _numbers(optimizer._schedule)}
            for group in optimizer._groups:
                options = dict(_of_group(group))
                for owner in (eager[x] for x in group["params"] if x in eager):
                    found |= {(owner, f"{part}'s {name}"): x for name, x in options.items()}
        return found


def _of_parameter(parameter: Tensor) -> Iterator[tuple[str, Setting]]:
    yield "stop_gradient", _attribute(parameter, "stop_gradient")
    if isinstance(parameter, Parameter) and hasattr(parameter, "optimize_attr"):
        yield "need_clip", _attribute(parameter, "need_clip")
        yield "learning_rate", _item(parameter.optimize_attr, "learning_rate", 1)
        yield from _of_object("regularizer", parameter.regularizer)


def _of_group(group: dict[str, Any]) -> Iterator[tuple[str, Setting]]:
    for name, option in ({"learning_rate": 1} | group).items():
        if _is_number(option):
            yield name, _item(group, name, option)
        elif name != "params":
            yield from _of_object(name, option)


def _of_object(name: str, item: object) -> Iterator[tuple[str, Setting]]:
    """Its class is only compared, since a checkpoint builds no objects."""
    yield name, Setting(None if item is None else type(item).__name__, lambda _: None)
    yield from ((f"{name}.{inner}", x) for inner, x in _numbers(item))


def _numbers(holder: object) -> Iterator[tuple[str, Setting]]:
    """Its public attributes that are numbers, but for those that a schedule saves itself."""
    is_ours = type(holder).__module__.startswith("dpt.")
    saved = holder.keys if isinstance(holder, LRScheduler) else ()
    for name, member in getattr(holder, "__dict__", {}).items():
        if _is_number(member) and not name.startswith("_") and name not in (*saved, "verbose"):
            yield name, _attribute(holder, name) if is_ours else Setting(member, None)
        elif is_ours and isinstance(member, LRScheduler):  # the one that a warm-up leads into
            yield from ((f"{name}.{inner}", x) for inner, x in _numbers(member))


def _attribute(holder: object, name: str) -> Setting:
    return Setting(_plain(getattr(holder, name)), partial(setattr, holder, name))


def _item(holder: dict[str, Any], name: str, default: object) -> Setting:
    return Setting(_plain(holder.get(name, default)), partial(holder.__setitem__, name))


def _plain(value: object) -> object:
    return value if _is_number(value) else type(value).__name__


def _is_number(*values: object) -> bool:
    return all(isinstance(x, (int, float, np.floating, np.integer, np.bool_)) for x in values)


def _differ(a: object, b: object) -> bool:
    return a != b and (a == a or b == b)  # NaN is no change from NaN


def _by_owner(values: Mapping[Key, object]) -> dict[Name, dict[str, object]]:
    owners: dict[Name, dict[str, object]] = {}
    for (owner, name), value in values.items():
        owners.setdefault(owner, {})[name] = value
    return owners


def _by_key(owners: Mapping[Name, Mapping[str, object]], names: Names) -> dict[Key, object]:
    """With each parameter under the name that it has here."""
    return {
        (owner if (parameter := names.find(owner)) is None else names.of[parameter], name): value
        for owner, values in owners.items()
        for name, value in values.items()
    }


def _warn_if_frozen_again(names: Names) -> None:
    """Version 1 has no settings, but shows which parameters have had a gradient."""
    if frozen := [shown(name) for x, name in names.of.items() if x._had_grad and x.stop_gradient]:
        warn(
            f"These are frozen here, but the saved run had trained them: {_listed(frozen)}. If it "
            "had unfrozen them, do so again: a checkpoint of version 1 does not say."
        )


def _label(key: Key) -> str:
    return f"{key[1]} of {shown(key[0])}"


def _listed(items: list[str]) -> str:
    more = f"; and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return "; ".join(items[:_LISTED]) + more
