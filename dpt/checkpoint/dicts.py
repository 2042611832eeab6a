"""A plain dict as a part of a checkpoint."""

import operator
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from dpt.checkpoint.structure import Keys
from dpt.tensor.state_dicts import is_stored, set_tensor
from dpt.tensor.tensor import Tensor


class DictPart:
    """A key that the dict starts with and a checkpoint lacks is new in the script, so it stays.

    Unless the saved run had deleted it: a resumed run must not find finished work in its queue.
    """

    def __init__(self, contents: MutableMapping[Any, Any]) -> None:
        self.contents = contents
        self._first_keys = list(_paths(contents))

    def deleted(self) -> list[Keys]:
        present = set(_paths(self.contents))
        return [path for path in self._first_keys if path not in present]

    def restore(self, saved: Mapping[Any, Any], deleted: Iterable[Keys]) -> None:
        kept, filled = set(self._first_keys).difference(deleted), set[int]()

        def refill(target: Any, saved: Any, path: Keys) -> Any:
            """`saved`, but in the dicts and tensors of `target`, as steps and scripts hold them."""
            if id(target) in filled:
                return saved
            if isinstance(target, MutableMapping) and isinstance(saved, Mapping):
                filled.add(id(target))
                new = {k: x for k, x in target.items() if k not in saved and (*path, k) in kept}
                members = {k: refill(target.get(k), x, (*path, k)) for k, x in saved.items()}
                target.clear()
                target.update(members | new)
                return target
            if isinstance(target, Tensor) and described(target) == described(saved):
                filled.add(id(target))
                set_tensor(target, saved)
                return target
            if _is_alike_list(target, saved) and any(x.persistable for _, x in tensors_in(target)):
                filled.add(id(target))
                items = [refill(target[i], x, (*path, i)) for i, x in enumerate(saved)]
                if isinstance(target, list):
                    target[:] = items
                return target if all(map(operator.is_, items, target)) else tuple(items)
            return saved

        refill(self.contents, saved, ())
        for _, tensor in tensors_in(self.contents):
            if is_stored(tensor):  # it had no tensor to go into
                tensor._storage()


def tensors_in(item: object, holders: tuple[int, ...] = ()) -> Iterator[tuple[Keys, Tensor]]:
    """Those in nested dicts, lists and tuples, each with the keys that lead to it."""
    if isinstance(item, Tensor):
        yield (), item
    elif isinstance(item, Mapping | list | tuple) and id(item) not in holders:
        for key, member in item.items() if isinstance(item, Mapping) else enumerate(item):
            if not isinstance(member, (int, float, str)):
                inside = tensors_in(member, (*holders, id(item)))
                yield from (((key, *keys), x) for keys, x in inside)


def _is_alike_list(target: Any, saved: Any) -> bool:
    kind = list if isinstance(target, list) else tuple
    return isinstance(target, kind) and isinstance(saved, kind) and len(target) == len(saved)


def described(item: object) -> str:
    if isinstance(item, Tensor):
        return f"{item.dtype}{item.shape}"
    return "missing" if item is None else "no tensor"


def _paths(mapping: Mapping[Any, Any], holders: tuple[int, ...] = ()) -> Iterator[Keys]:
    holders += (id(mapping),)
    for key, member in mapping.items():
        yield (key,)
        if isinstance(member, Mapping) and id(member) not in holders:
            yield from ((key, *rest) for rest in _paths(member, holders))
