"""Names that tell a run's parameters apart in a checkpoint, in whatever order they were built."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from dpt.checkpoint.dicts import tensors_in
from dpt.checkpoint.messages import warn
from dpt.nn.layer import Layer
from dpt.optimizer.matching import Entries, identities, saved_positions
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.slots import by_parameter
from dpt.static.program import Program
from dpt.tensor.tensor import Parameter, Tensor

Name: TypeAlias = tuple[str, Any]
"""A part, and a key in it: a path, a variable's name, a dict's keys, or an optimizer's position."""


class Names:
    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        self._updated = {n: updated_by(x) for n, x in parts.items() if isinstance(x, Optimizer)}
        optimized = {x for parameters in self._updated.values() for x in parameters}
        # Models first: a dict may hold their weights for a while, and not in the next process.
        holders = sorted(parts.items(), key=lambda item: not isinstance(item[1], Layer | Program))
        self._named: dict[Name, Tensor] = {
            (name, key): x
            for name, part in holders
            for key, x in _tensors(part)
            if isinstance(x, Parameter) or x in optimized
        }
        self._positioned: dict[Name, Tensor] = {
            (name, position): x
            for name, parameters in self._updated.items()
            for position, x in enumerate(parameters)
        }
        self.of: dict[Tensor, Name] = {}
        """One name for each parameter. A position serves only one that no other part holds."""
        for name, parameter in (self._named | self._positioned).items():
            self.of.setdefault(parameter, name)

    def state(self) -> dict[str, list[Name | None]]:
        """For each optimizer, the names of its parameters."""
        return {
            optimizer: [self.of[x] if self.of[x] in self._named else None for x in parameters]
            for optimizer, parameters in self._updated.items()
        }

    def find(self, name: Name) -> Tensor | None:
        """The parameter that has this name, or that had it in the state given to `match`."""
        return self._named.get(name, self._positioned.get(name))

    def match(self, optimizer: str, state: Mapping[str, Any]) -> list[int] | None:
        """For each of an optimizer's parameters, its position in a checkpoint.

        None if the state is of another kind or size, which the optimizer itself will judge.
        """
        parameters, saved = self._updated[optimizer], state["parts"][optimizer]
        entries = saved.get("parameters") if isinstance(saved, Mapping) else None
        if not isinstance(entries, list) or len(entries) != len(parameters):
            return None
        if "names" in state:
            positions = self._by_name(parameters, state["names"][optimizer], entries)
        else:
            positions = self._by_saved_order(optimizer, state["parts"], entries)
        self._positioned |= {(optimizer, i): x for i, x in zip(positions, parameters, strict=True)}
        return positions

    def _by_name(
        self, parameters: list[Tensor], names: list[Name | None], entries: Entries
    ) -> list[int]:
        positions: dict[Tensor, int] = {}
        own = set(parameters)
        for position, name in enumerate(names):
            if name is not None:
                if (parameter := self._named.get(name)) not in own or parameter in positions:
                    raise ValueError(
                        f"It has state for {shown(name)}, which is not a parameter of this "
                        "optimizer, or is tied to another."
                    )
                positions[parameter] = position
        if rest := [i for i, x in enumerate(parameters) if x not in positions]:
            unnamed = [position for position, name in enumerate(names) if name is None]
            here = identities(parameters)
            found = saved_positions([entries[i] for i in unnamed], [here[i] for i in rest])
            positions |= {parameters[i]: unnamed[j] for i, j in zip(rest, found, strict=True)}
        return [positions[x] for x in parameters]

    def _by_saved_order(
        self, optimizer: str, saved_parts: Mapping[str, Any], entries: Entries
    ) -> list[int]:
        """Version 1 has no names for an optimizer's entries, but has each model's order.

        A group that follows its model's order here is taken to have followed it then.
        """
        parameters, groups = self._updated[optimizer], self._parts[optimizer]._groups
        group_of = {x: i for i, group in enumerate(groups) for x in group["params"]}
        here = {x: rank for rank, x in enumerate(dict.fromkeys(self._named.values()))}
        saved_names = (
            (name, key)
            for name in dict.fromkeys(name for name, _ in self._named)
            for keys, _ in tensors_in(saved_parts[name])
            for key in (keys, *keys[:1])
        )
        saved_order = dict.fromkeys(self._named[x] for x in saved_names if x in self._named)
        there = {x: rank for rank, x in enumerate(saved_order)}
        runs = defaultdict[tuple[int | None, str], list[int]](list)
        for position, parameter in enumerate(parameters):
            if parameter in there:
                runs[group_of.get(parameter), self.of[parameter][0]].append(position)
        unmoved, own = list(range(len(parameters))), set(parameters)
        positions = list(unmoved)
        for run in runs.values():
            if run == sorted(run, key=lambda i: here[parameters[i]]):
                earlier = sorted(run, key=lambda i: there[parameters[i]])
                for i, position in zip(earlier, run, strict=True):
                    positions[i] = position
        if [list(entries[i]["shape"]) for i in positions] != [x.shape for x in parameters]:
            positions = unmoved
        ranks = [there[x] for x in here if x in there and x in own]
        if ranks != sorted(ranks):
            taken = "as they are here" if positions == unmoved else "in the saved model's order"
            warn(
                "The layers were built in another order, and this checkpoint, of version 1, does "
                f"not name the parameters of {optimizer!r}. They are taken to have been listed "
                f"{taken}. To be sure, resume once with the layers in their old order, and save."
            )
        return positions


def updated_by(optimizer: Optimizer) -> list[Tensor]:
    return list(by_parameter(optimizer._slots, optimizer._parameters or ()))


def in_order(state: Any, positions: Iterable[int] | None) -> Any:
    """An optimizer's state with these entries, and nothing by which it would match them again."""
    if positions is None:
        return state
    dropped = ("name", "checksum", "trainable")
    entries = (state["parameters"][position] for position in positions)
    return state | {"parameters": [{k: x[k] for k in x if k not in dropped} for x in entries]}


def shown(name: Name) -> str:
    part, key = name
    if isinstance(key, str):
        return f"{part}.{key}" if key else part
    if isinstance(key, tuple):
        return part + "".join(f"[{x!r}]" for x in key)
    return f"parameter {key} of {part}"


def _tensors(part: object) -> Iterator[tuple[Any, Tensor]]:
    """A tied one comes under each of its keys."""
    if isinstance(part, Layer):
        yield from Layer.state_dict(part).items()
    elif isinstance(part, Program):
        yield from part._lasting().items()
    elif not hasattr(part, "set_state_dict"):
        yield from tensors_in(part)
