"""Takes an optimizer's state out and puts it back. Each entry returns to its own parameter."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from dpt import unique_name
from dpt.ir.op import Type
from dpt.ops.creation import to_tensor
from dpt.optimizer.matching import identities, saved_positions
from dpt.tensor.dispatch import as_tensor, new_state
from dpt.tensor.scope import Scoped
from dpt.tensor.state_dicts import is_stored, set_tensor
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Tensor

Slots: TypeAlias = dict[tuple[Tensor, str], Tensor]


def gather(slots: Slots) -> None:
    """Make whole those of which each worker has a share. All workers must call this."""
    for slot in slots.values():
        if isinstance(slot._data, Storage):
            slot._data.gathered()


def saved(
    slots: Slots, parameters: Iterable[Tensor], view: Callable[[Tensor], Tensor] | None = None
) -> list[dict[str, Any]]:
    """With `view`, nothing is read: it stands in for each snapshot, and 0 for each checksum."""
    if view is None:
        gather(slots)
    owned, take = by_parameter(slots, parameters), view or (lambda slot: Tensor(slot._read()))
    identified = identities(list(owned), None if view is None else lambda _: 0)
    return [
        {
            **identity,
            "trainable": parameter.requires_grad,
            "state": {name: take(own[name]) for name in sorted(own)},
        }
        for (parameter, own), identity in zip(owned.items(), identified, strict=True)
    ]


def fitted(
    slots: Slots, parameters: Iterable[Tensor], entries: Sequence[Mapping[str, Any]]
) -> Slots:
    """The values in what `saved` returned, if they suit these parameters."""
    owned = by_parameter(slots, parameters)
    if len(entries) != len(owned):
        raise ValueError(
            f"The state is for {len(entries)} parameters, but this optimizer has {len(owned)}."
        )
    if any("name" in entry for entry in entries):  # a Checkpointer's are in order already
        entries = [entries[i] for i in saved_positions(entries, identities(list(owned)))]
    values = {}
    for position, ((parameter, own), entry) in enumerate(zip(owned.items(), entries, strict=True)):
        label = f"parameter {position} ({parameter.name})"
        if (entry["dtype"], list(entry["shape"])) != (parameter.dtype.name, parameter.shape):
            raise ValueError(
                f"The state has {entry['dtype']}{list(entry['shape'])} for {label}, which is "
                f"{parameter.dtype}{parameter.shape}."
            )
        if isinstance(parameter._data, Scoped) and own.keys() != entry["state"].keys():
            raise ValueError(
                f"The state has {list(entry['state'])} for {label}, but the program keeps "
                f"{sorted(own)}. Call minimize first."
            )
        for name, given in entry["state"].items():
            value = given if is_stored(given) else to_tensor(as_tensor(given))
            values[parameter, name] = value
            if value.shape not in ([own[name].shape] if name in own else [parameter.shape, []]):
                raise ValueError(f"The state's {name} of shape {value.shape} does not fit {label}.")
    _warn_if_frozen_otherwise(owned, entries)
    return values


def _warn_if_frozen_otherwise(
    parameters: Iterable[Tensor], entries: Sequence[Mapping[str, Any]]
) -> None:
    for parameter, entry in zip(parameters, entries, strict=True):
        if entry.get("trainable", parameter.requires_grad) != parameter.requires_grad:
            then, now = ("trained", "frozen") if entry["trainable"] else ("frozen", "trained")
            warnings.warn(
                f"{entry.get('name') or parameter.name!r} was {then} when the optimizer's state "
                f"was saved, but is {now} here. To go on as before, set stop_gradient as it was.",
                RuntimeWarning,
                stacklevel=4,
            )
            return


def replace(slots: Slots, values: Slots) -> None:
    """Slots that exist are kept, as steps hold them. Adding or dropping one makes steps retrace."""
    for key in slots.keys() - values.keys():
        del slots[key]
    for (parameter, name), value in values.items():
        if (parameter, name) in slots:
            set_tensor(slots[parameter, name], value)
        else:
            label = unique_name.generate(f"{parameter.name}_{name}")
            kind = Type(value.dims, value.dtype)
            slots[parameter, name] = new_state(Tensor, label, kind, value.detach)


def by_parameter(slots: Slots, parameters: Iterable[Tensor]) -> dict[Tensor, dict[str, Tensor]]:
    """After the given parameters come those that only `minimize` knew, in order of update."""
    owned: dict[Tensor, dict[str, Tensor]] = {parameter: {} for parameter in parameters}
    for (parameter, name), slot in slots.items():
        owned.setdefault(parameter, {})[name] = slot
    return owned
