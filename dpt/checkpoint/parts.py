"""What a checkpoint holds: the state of each part, pending gradients, and the random state."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any
from weakref import WeakSet

from dpt.checkpoint.dicts import DictPart, described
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

    def epochs(self) -> list[str]:
        """The script's counts of epochs; as text, since a tensor could be changed in place."""
        return [repr(x.contents["epoch"]) for x in self._dicts.values() if "epoch" in x.contents]

    def state(self) -> dict[str, Any]:
        """Every worker must call this, as sharded state is gathered."""
        gradients: dict[str, dict[str | int, Any]] = {}
        for name, key, parameter in self._parameters():
            if parameter._had_grad:  # once cleared, it still makes an optimizer update with zeros
                pending = (None, None) if parameter._grad is None else split(parameter._grad)
                gradients.setdefault(name, {})[key] = pending
        return {
            "parts": {n: x if n in self._dicts else x.state_dict() for n, x in self._parts.items()},
            "gradients": gradients,
            "deleted": {name: part.deleted() for name, part in self._dicts.items()},
            "random": {
                "seed": int(random._seed),
                "counter": int(random._counter),
                "shuffles": dict(random._shuffles),
                "seeded": [n for n, scopes in self._seeded_scopes() if global_scope() in scopes],
            },
        }

    def require_fit(self, state: Any) -> None:
        """Layers and programs would take a state that covers only some of their tensors."""
        if not isinstance(state, dict) or state.keys() - {"deleted"} != _SECTIONS:
            raise ValueError("It was not written by a Checkpointer.")
        if state["parts"].keys() != self._parts.keys():
            raise ValueError(f"It has the parts {list(state['parts'])}, not {list(self._parts)}.")
        for name, part in self._parts.items():
            saved = state["parts"][name]
            if isinstance(part, Layer | Program):
                own = part.state_dict() if isinstance(part, Layer) else part._lasting()
                _require_same_tensors(name, saved, own)
            elif name in self._dicts:
                if not isinstance(saved, dict):
                    raise ValueError(f"Its part {name!r} is not a dict.")
                weights = {key: x for key, x in part.items() if isinstance(x, Parameter)}
                _require_same_tensors(name, {key: saved.get(key) for key in weights}, weights)

    def set_state(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts.items():
            if name in self._dicts:
                deleted = state.get("deleted", {}).get(name, ())
                self._dicts[name].restore(state["parts"][name], deleted)
            else:
                try:
                    part.set_state_dict(state["parts"][name])
                except ValueError as error:
                    raise ValueError(f"The part {name!r} differs. {error}") from error
        for name, key, parameter in self._parameters():
            gradients = state["gradients"].get(name, {})
            ids, rows = gradients.get(key, (None, None))
            parameter._grad = rows if ids is None else RowGradient([(ids, rows)], parameter)
            parameter._had_grad = key in gradients
        random._seed.set_value(state["random"]["seed"])
        random._counter.set_value(state["random"]["counter"])
        set_shuffles(state["random"]["shuffles"])
        for name, scopes in self._seeded_scopes():
            (scopes.add if name in state["random"]["seeded"] else scopes.discard)(global_scope())

    def _seeded_scopes(self) -> Iterator[tuple[str, WeakSet[Scope]]]:
        """Where each program's `random_seed` has taken effect. It must not do so a second time."""
        for name, part in self._parts.items():
            if isinstance(part, Program):
                yield name, executor._seeded.setdefault(part, WeakSet())

    def _parameters(self) -> Iterator[tuple[str, str | int, Tensor]]:
        """Each eager parameter once, with the first part that has it and its key there."""
        seen: set[Tensor] = set()
        for name, part in self._parts.items():
            members: Iterator[tuple[str | int, Tensor]] = iter(())
            if isinstance(part, Layer):
                members = part.named_parameters()
            elif isinstance(part, Optimizer):
                members = enumerate(part._parameters or ())
            for key, parameter in members:
                if parameter not in seen and not isinstance(parameter._data, Scoped):
                    seen.add(parameter)
                    yield name, key, parameter


def _is_optimizer_snapshot(part: Mapping[str, Any]) -> bool:
    match part:
        case {"optimizer": str(), "parameters": [{"state": _}, *_]}:
            return True
    return False


def _require_same_tensors(name: str, saved: Any, own: Mapping[str, Tensor]) -> None:
    saved = saved if isinstance(saved, dict) else {}
    for key in {**own, **saved}:
        there, here = described(saved.get(key)), described(own.get(key))
        if there != here:
            raise ValueError(
                f"The part {name!r} differs: {key!r} is {there} in the checkpoint, but {here} here."
            )
