"""Gives a blank model its weights: from a checkpoint, or random ones."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from dpt import Tensor
from dpt.checkpoint.index import StoredArrays
from dpt.inference import ModelError
from dpt.models.pretrained import FEATURES, PretrainedModel
from dpt.models.saving import Slot
from dpt.tensor.lazy import LazyTranspose, row_blocks
from dpt.tensor.mode import mode

_OLD_LEAVES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_READERS = 4
_FLOATS = ("F16", "BF16", "F32", "F64")


def require_room(model: PretrainedModel) -> None:
    needed = sum(x.size * x.dtype.itemsize for x in model.parameters())
    if needed > (total := psutil.virtual_memory().total) and not mode.is_lazy:
        raise ModelError(
            f"The config describes {needed / 1e9:,.1f} GB of weights, but this host has "
            f"{total / 1e9:,.1f} GB of memory."
        )


def randomize(model: PretrainedModel, slots: Iterable[Slot]) -> None:
    for slot in slots:
        slot.weight.set_value(model._first_values(slot.path, slot.weight))


def load(model: PretrainedModel, path: Path, saved_task: str | None, is_head_new: bool) -> None:
    """Everything is checked against the files' headers before a weight is read."""
    with StoredArrays(path) as stored:
        has_prefix = any(key.startswith(model._prefix) for key in stored)
        pooler = model._key_of("pooler", has_prefix)
        has_pooler = any(key.startswith(f"{pooler}.") for key in stored)
        if pooler and not has_pooler and model.task == FEATURES:
            vars(model)["pooler"] = None  # it is kept only to be saved again
        loaded, fresh, claimed = [], [], set[str]()
        for slot in model._slots(has_prefix):
            found = [key for key in _spellings(model, slot) if key in stored]
            claimed.update(found)
            if is_head_new and _is_replaced(slot, has_pooler, saved_task == model.task):
                fresh.append(slot)
                continue
            require_fit(stored, found, slot.key, slot.stored_shape)
            loaded.append((slot, found))
        _refuse_unclaimed(model, stored, claimed, has_prefix, saved_task == model.task)
        require_room(model)
        with ThreadPoolExecutor(_READERS) as pool:
            each = map if mode.is_lazy else pool.map  # LazyGuard holds only in this thread
            reads = list(each(lambda pair: read(stored, pair[1], pair[0]), loaded))
        for (slot, _), values in zip(loaded, reads, strict=True):
            slot.weight.set_value(values)
    randomize(model, fresh)


def read(stored: StoredArrays, keys: list[str], slot: Slot) -> Tensor:
    for twin in keys[1:]:
        if not _are_equal(stored, keys[0], twin):
            raise ModelError(
                f"{keys[0]!r} and {twin!r} differ in {stored.path}, but the config says that they "
                "are one weight. To keep both, pass tie_word_embeddings=False."
            )
    if mode.is_lazy:
        lazy = stored.lazy(keys[0])
        return Tensor(LazyTranspose(lazy) if slot.is_transposed else lazy).astype(slot.weight.dtype)
    array = stored.floats(keys[0], slot.is_transposed)
    return Tensor(array.astype(slot.weight.dtype, copy=False))


def _are_equal(stored: StoredArrays, first: str, second: str) -> bool:
    return all(
        np.array_equal(stored.rows(first, block), stored.rows(second, block), equal_nan=True)
        for block in row_blocks(tuple(stored.shape(first)))
    )


def _spellings(model: PretrainedModel, slot: Slot) -> list[str]:
    key = slot.key
    if model._tied_paths and slot.path == model._tied_paths[0]:
        return [key, f"{model._key_of(model._tied_paths[1])}.weight"]
    old = (key.removesuffix(new) + old for new, old in _OLD_LEAVES.items() if key.endswith(new))
    return [key, *old]


def _is_replaced(slot: Slot, has_pooler: bool, is_same_task: bool) -> bool:
    """For a new head: whether this weight is one of those that start afresh."""
    part = slot.path.split(".")[0]
    if part == "pooler":  # pretraining trains it too, so any checkpoint may have one
        return not (has_pooler or is_same_task)
    return part != "base" and (not is_same_task or part == "classifier")


def require_fit(stored: StoredArrays, found: list[str], wanted: str, shape: list[int]) -> None:
    """`found` has the keys under which the weight `wanted` is stored."""
    if not found:
        raise ModelError(f"{stored.path} lacks the weight {wanted!r}, which the config calls for.")
    for key in found:
        if stored.shape(key) != shape:
            raise ModelError(
                f"{key!r} has shape {stored.shape(key)} in {stored.path}, but the config calls for "
                f"{shape}."
            )
        if stored.dtype(key) not in _FLOATS:
            raise ModelError(
                f"{key!r} is stored as {stored.dtype(key)} in {stored.path}. dpt reads floats of "
                "16 bits or more, and no quantized weights."
            )


def _refuse_unclaimed(
    model: PretrainedModel,
    stored: StoredArrays,
    claimed: set[str],
    has_prefix: bool,
    is_same_task: bool,
) -> None:
    """A weight that nothing reads means that the checkpoint is of another model than the config."""
    unclaimed = [
        key
        for key in stored
        if key not in claimed and not re.search(model._unused_keys, key)
        if is_same_task or not _is_of_head(model, key, has_prefix)
    ]
    if unclaimed:
        raise ModelError(
            f"{stored.path} has weights that the config's model has no place for, so its result "
            f"would differ: {unclaimed[0][:200]!r} and {len(unclaimed) - 1} more."
        )


def _is_of_head(model: PretrainedModel, key: str, has_prefix: bool) -> bool:
    is_outside_base = has_prefix and not key.startswith(model._prefix)
    return is_outside_base or key.startswith(f"{model._key_of('classifier', has_prefix)}.")
