"""A plain dict as a part of a checkpoint."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from dpt.checkpoint.structure import Keys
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
                target.set_value(saved)
                return target
            return saved

        refill(self.contents, saved, ())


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
