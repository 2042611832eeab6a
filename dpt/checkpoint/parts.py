"""What a checkpoint holds: the state of each part, pending gradients, and the random state."""

import contextlib
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from types import UnionType
from typing import Any
from weakref import WeakSet

from dpt.checkpoint.dicts import DictPart, described, tensors_in
from dpt.checkpoint.names import Names, in_order, updated_by
from dpt.checkpoint.ranks import view_of
from dpt.io.position import set_shuffles
from dpt.nn.layer import Layer
from dpt.ops import random
from dpt.ops.embedding import RowGradient
from dpt.ops.row_gradients import split
from dpt.optimizer.optimizer import Optimizer
from dpt.static import executor
from dpt.static.program import Program
from dpt.tensor.scope import Scope, Scoped, global_scope
from dpt.tensor.tensor import Parameter, Tensor

_SECTIONS = {"parts", "gradients", "random"}
_LATER_SECTIONS = {"deleted", "names", "settings", "history"}


class Parts:
    def __init__(self, parts: Mapping[str, Any]) -> None:
        if not parts:
            raise TypeError("Name the parts to save, as in Checkpointer(folder, model=model).")
        for name, part in parts.items():
            has_methods = hasattr(part, "state_dict") and hasattr(part, "set_state_dict")
            if not has_methods and not isinstance(part, MutableMapping):
                raise TypeError(
                    f"The part {name!r}, of type {type(part).__name__}, cannot be restored in "
                    "place. Put it in a dict, or give it state_dict and set_state_dict."
                )
            if not has_methods and _is_optimizer_snapshot(part):
                raise TypeError(
                    f"The part {name!r} is a snapshot of an optimizer, which training would leave "
                    "behind. Pass the optimizer itself, not its state_dict()."
                )
        self._parts = dict(sorted(parts.items()))  # the order of the keywords does not matter
        self._dicts = {
            n: DictPart(x) for n, x in self._parts.items() if not hasattr(x, "set_state_dict")
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def of(self, kind: type | UnionType) -> dict[str, Any]:
        return {name: part for name, part in self._parts.items() if isinstance(part, kind)}

    def names(self) -> Names:
        return Names(self._parts)

    def own_state(self, name: str) -> Any:
        return self._parts[name] if name in self._dicts else self._parts[name].state_dict()

    def saved_epoch(self, state: Mapping[str, Any]) -> float | None:
        """The script's count of epochs in a checkpoint, if it keeps one as a number."""
        for saved in map(state["parts"].get, self._dicts):
            if isinstance(saved, Mapping):
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    return float(saved["epoch"])
        return None

    def epochs(self) -> list[str]:
        """The script's counts of epochs; as text, since a tensor could be changed in place."""
        return [repr(x.contents["epoch"]) for x in self._dicts.values() if "epoch" in x.contents]

    def state(self) -> dict[str, Any]:
        """Every worker must call this. It holds the tensors themselves, not snapshots of them.

        Its optimizers' checksums are left for `weighed_entries`.
        """
        names = self.names()
        gradients: dict[str, dict[object, Any]] = {}
        for parameter, (name, key) in names.of.items():
            # Once cleared, a gradient still makes an optimizer update with zeros.
            if parameter._had_grad and not isinstance(parameter._data, Scoped):
                gradient = None if parameter._grad is None else parameter.grad  # with its sum taken
                pending = (None, None) if gradient is None else split(gradient)
                gradients.setdefault(name, {})[key] = pending
        return {
            "parts": {name: self._view(name) for name in self._parts},
            "names": names.state(),
            "gradients": gradients,
            "deleted": {name: part.deleted() for name, part in self._dicts.items()},
            "random": {
                "seed": int(random._seed),
                "counter": int(random._counter),
                "shuffles": dict(random._shuffles),
                "seeded": [n for n, scopes in self._seeded_scopes() if global_scope() in scopes],
            },
        }

    def _view(self, name: str) -> Any:
        part = self._parts[name]
        if _inherits(part, Optimizer, "state_dict"):
            return part._state(view_of)
        if _inherits(part, Program, "state_dict"):
            return {key: view_of(x) for key, x in part._lasting().items()}
        return self.own_state(name)

    def weighed_entries(self) -> dict[str, list[Tensor]]:
        """For each optimizer whose checksums `state` leaves out, its entries' parameters."""
        optimizers = self.of(Optimizer).items()
        return {n: updated_by(x) for n, x in optimizers if _inherits(x, Optimizer, "state_dict")}

    def streamed_tensors(self, state: Mapping[str, Any]) -> set[Tensor]:
        """Those that `set_state` can read one at a time. A user's code might keep one unread."""
        streamed, others = [], [state["gradients"]]
        for name, part in self._parts.items():
            saved = state["parts"][name]
            if _inherits(part, Optimizer, "set_state_dict") and isinstance(saved, Mapping):
                streamed.append(saved.get("parameters"))
            elif name in self._dicts or any(
                _inherits(part, kind, "set_state_dict") for kind in (Layer, Program)
            ):
                streamed.append(saved)
            else:
                others.append(saved)
        return {x for _, x in tensors_in(streamed)} - {x for _, x in tensors_in(others)}

    def outline(self) -> "Outline":
        optimized = {x for optimizer in self.of(Optimizer).values() for x in updated_by(optimizer)}
        outline = Outline(list(self._parts), {}, {})
        for name, part in self._parts.items():
            if isinstance(part, Layer | Program):
                own = part.state_dict() if isinstance(part, Layer) else part._lasting()
                outline.models[name] = {key: described(x) for key, x in own.items()}
            elif name in self._dicts:
                weights = {k: described(x) for k, x in part.items() if isinstance(x, Parameter)}
                trained = {keys: described(x) for keys, x in tensors_in(part) if x in optimized}
                outline.dicts[name] = weights, trained
        return outline

    def set_state(self, state: Mapping[str, Any]) -> Names:
        """Returns the names that the parameters have in `state`."""
        optimizers = self.of(Optimizer)
        for name in (name for name in self._parts if name not in optimizers):
            if name in self._dicts:
                deleted = state.get("deleted", {}).get(name, ())
                self._dicts[name].restore(state["parts"][name], deleted)
            else:
                with _naming(name):
                    self._parts[name].set_state_dict(state["parts"][name])
        names = self.names()
        for name, optimizer in optimizers.items():  # last, as their state may follow the weights
            with _naming(name):
                optimizer.set_state_dict(in_order(state["parts"][name], names.match(name, state)))
        gradients = {
            names.find((name, key)): pending
            for name, by_key in state["gradients"].items()
            for key, pending in by_key.items()
        }
        for parameter in (x for x in names.of if not isinstance(x._data, Scoped)):
            ids, rows = gradients.get(parameter, (None, None))
            parameter._grad = rows if ids is None else RowGradient([(ids, rows)], parameter)
            parameter._had_grad = parameter in gradients
        random._seed.set_value(state["random"]["seed"])
        random._counter.set_value(state["random"]["counter"])
        set_shuffles(state["random"]["shuffles"])
        for name, scopes in self._seeded_scopes():
            (scopes.add if name in state["random"]["seeded"] else scopes.discard)(global_scope())
        return names

    def _seeded_scopes(self) -> Iterator[tuple[str, WeakSet[Scope]]]:
        """Where each program's `random_seed` has taken effect. It must not do so a second time."""
        for name, part in self._parts.items():
            if isinstance(part, Program):
                yield name, executor._seeded.setdefault(part, WeakSet())


@dataclass
class Outline:
    """The tensors that a checkpoint must have, each as it is `described`."""

    parts: list[str]
    models: dict[str, dict[Any, str]]
    dicts: dict[str, tuple[dict[Any, str], dict[Any, str]]]
    """A dict's own parameters, and the tensors at any depth that an optimizer updates."""

    def require_fit(self, state: Any) -> None:
        """Layers and programs would take a state that covers only some of their tensors."""
        require_checkpoint(state)
        if state["parts"].keys() != set(self.parts):
            raise ValueError(f"It has the parts {list(state['parts'])}, not {self.parts}.")
        for name in self.parts:
            saved = state["parts"][name]
            if name in self.models:
                _require_same_tensors(name, saved, self.models[name])
            elif name in self.dicts:
                if not isinstance(saved, dict):
                    raise ValueError(f"Its part {name!r} is not a dict.")
                (weights, trained), there = self.dicts[name], dict(tensors_in(saved))
                _require_same_tensors(name, {key: saved.get(key) for key in weights}, weights)
                _require_same_tensors(name, {keys: there.get(keys) for keys in trained}, trained)


def require_checkpoint(state: object) -> None:
    if not isinstance(state, dict) or state.keys() - _LATER_SECTIONS != _SECTIONS:
        raise ValueError("It was not written by a Checkpointer.")


@contextlib.contextmanager
def _naming(part: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"The part {part!r} differs. {error}") from error


def _inherits(part: object, kind: type, method: str) -> bool:
    """Whether the part has dpt's own method, and no user's in its place."""
    return getattr(getattr(part, method, None), "__func__", None) is getattr(kind, method)


def _is_optimizer_snapshot(part: Mapping[str, Any]) -> bool:
    match part:
        case {"optimizer": str(), "parameters": [{"state": _}, *_]}:
            return True
    return False


def _require_same_tensors(name: str, saved: Any, own: Mapping[Any, str]) -> None:
    saved = saved if isinstance(saved, dict) else {}
    for key in {**own, **saved}:
        there, here = described(saved.get(key)), own.get(key, described(None))
        if there != here:
            raise ValueError(
                f"The part {name!r} differs: {key!r} is {there} in the checkpoint, but {here} here."
            )
