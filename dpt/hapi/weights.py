"""The files of `Model.save` and `Model.load`."""

import os
import warnings
from pathlib import Path
from typing import Any

from dpt.checkpoint.file import load, save
from dpt.hapi.steps import Setup

_WEIGHTS, _OPTIMIZER, _SCALER = ".pdparams", ".pdopt", ".pdscaler"


def save_state(setup: Setup, path: str | os.PathLike[str]) -> None:
    if not os.path.basename(prefix := _prefix_of(path)):
        raise ValueError(f"{prefix!r} is a folder. Add a name for the files, as in 'run/final'.")
    for suffix, part in _parts_of(setup).items():
        save(part.state_dict(), prefix + suffix)


def load_state(
    setup: Setup, path: str | os.PathLike[str], skip_mismatch: bool, reset_optimizer: bool
) -> None:
    """On an error, nothing changes."""
    prefix, own = _prefix_of(path), setup.network.state_dict()
    saved = load(prefix + _WEIGHTS)
    misfits = {
        key: f"{key} is {list(saved[key].shape) if key in saved else 'missing'} there, and "
        f"{tensor.shape} here"
        for key, tensor in own.items()
        if key not in saved or list(saved[key].shape) != tensor.shape
    }
    if misfits:
        problem = f"{prefix}{_WEIGHTS} does not fit the network: {'; '.join(misfits.values())}."
        if not skip_mismatch:
            raise ValueError(f"{problem} To load the rest, pass skip_mismatch=True.")
        warnings.warn(f"{problem} Those, and the optimizer, stay as they are.", stacklevel=3)
    states = {_WEIGHTS: saved | {key: own[key] for key in misfits}}
    parts = _parts_of(setup)
    if not (misfits or reset_optimizer):
        others = (suffix for suffix in parts if suffix != _WEIGHTS)
        states |= {x: load(prefix + x) for x in others if Path(prefix + x).exists()}
    before = {key: x.detach() for key, x in own.items()}
    try:
        for suffix, state in states.items():
            parts[suffix].set_state_dict(state)
    except ValueError as error:
        setup.network.set_state_dict(before)
        if suffix != _WEIGHTS:
            error.add_note("To load the weights alone, pass reset_optimizer=True.")
        raise


def _parts_of(setup: Setup) -> dict[str, Any]:
    parts = {_WEIGHTS: setup.network, _OPTIMIZER: setup.optimizer, _SCALER: setup.scaler}
    return {suffix: part for suffix, part in parts.items() if part is not None}


def _prefix_of(path: str | os.PathLike[str]) -> str:
    return os.path.expanduser(path).removesuffix(_WEIGHTS).removesuffix(_OPTIMIZER)
