"""RNN, GRU and LSTM, each as one `dpt.scan` for each direction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dpt
from dpt import Tensor
from dpt.nn import functional as F
from dpt.onnx.importing.converters.table import converts, option

States = tuple[Tensor, ...]
_ACTIVATIONS = {"sigmoid": F.sigmoid, "tanh": dpt.tanh, "relu": F.relu, "softsign": F.softsign}
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Cell(NamedTuple):
    """One direction's part of the node, but for the product with the input, which comes first."""

    weight: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Callable[[Tensor], Tensor]]
    resets_last: bool


def _simple_step(cell: _Cell, x: Tensor, h: Tensor) -> States:
    return (cell.activations[0](x + h @ cell.weight + cell.bias),)


def _gated_step(cell: _Cell, x: Tensor, h: Tensor) -> States:
    (gate, squash), edge = cell.activations, 2 * h.shape[-1]
    update, reset = gate(x[:, :edge] + h @ cell.weight[:, :edge] + cell.bias[:edge]).chunk(2, 1)
    weight, bias = cell.weight[:, edge:], cell.bias[edge:]
    past = reset * (h @ weight + bias) if cell.resets_last else (reset * h) @ weight + bias
    return ((1 - update) * squash(x[:, edge:] + past) + update * h,)


def _lstm_step(cell: _Cell, x: Tensor, h: Tensor, c: Tensor) -> States:
    gate, squash_input, squash_output = cell.activations
    i, o, f, new = (x + h @ cell.weight + cell.bias).chunk(4, 1)
    peeps = None if cell.peepholes is None else cell.peepholes.chunk(3)
    if peeps:
        i, f = i + peeps[0] * c, f + peeps[2] * c
    c = gate(f) * c + gate(i) * squash_input(new)
    return gate(o + peeps[1] * c if peeps else o) * squash_output(c), c


def _recurrent(step: Callable[..., States], gates: int, usual: list[str]) -> Callable[..., States]:
    def converter(
        x: Tensor,
        weight: Tensor,
        recurrence: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        h: Tensor | None = None,
        c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        direction: str,
        hidden_size: int | None = None,
        activations: Sequence[str] = (),
        clip: float | None = None,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> States:
        reversals = option("direction", direction, _REVERSALS)
        size, count = hidden_size or recurrence.shape[-1], len(reversals)
        shapes = [count, gates * size, x.shape[-1]], [count, gates * size, size]
        if x.ndim != 3 or (weight.shape, recurrence.shape) != shapes:
            raise ValueError(f"for an input of 3 axes its weights must have the shapes {shapes}")
        functions = [_activation(name, clip) for name in activations or usual * count]
        batch_axis = 0 if layout else 1
        x = x if layout else x.transpose([1, 0, 2])
        outputs, lasts = [], []
        for d, reverse in enumerate(reversals):
            zeros = dpt.zeros([x.dims[0], size], x.dtype)
            given = [h, c] if step is _lstm_step else [h]
            firsts = [zeros if s is None else s[:, d] if layout else s[d] for s in given]
            biases = (dpt.zeros([2 * gates * size], x.dtype) if bias is None else bias[d]).chunk(2)
            own = functions[d * len(usual) : (d + 1) * len(usual)]
            peeps = None if peepholes is None else peepholes[d]
            cell = _Cell(recurrence[d].T, biases[1], peeps, own, bool(linear_before_reset))
            inputs = x @ weight[d].T + biases[0]
            last, y = _unrolled(functools.partial(step, cell), firsts, inputs, lengths, reverse)
            outputs.append(y)
            lasts.append(last)
        y = dpt.stack(outputs, 2)
        states = (dpt.stack(both, 1 - batch_axis) for both in zip(*lasts, strict=True))
        return y if layout else y.transpose([1, 2, 0, 3]), *states

    return converter


def _activation(name: str, clip: float | None) -> Callable[[Tensor], Tensor]:
    function: Any = option("activations", name.lower(), _ACTIVATIONS)
    return function if clip is None else lambda x: function(x.clip(-clip, clip))


def _unrolled(
    step: Callable[..., States], firsts: list[Tensor], x: Tensor, lengths: Any, reverse: bool
) -> tuple[States, Tensor]:
    """Past a sample's length its states stay as they are, and its outputs are 0."""

    def advance(states: States, now: tuple[Tensor, Tensor | None]) -> tuple[States, Tensor]:
        new, is_real = step(now[0], *states), now[1]
        if is_real is None:
            return new, new[0]
        kept = tuple(dpt.where(is_real, a, b) for a, b in zip(new, states, strict=True))
        return kept, dpt.where(is_real, new[0], 0)

    mask = None if lengths is None else (dpt.arange(x.dims[1]) < lengths[:, None]).unsqueeze(2)
    return dpt.scan(advance, tuple(firsts), (x, mask), reverse=reverse, axis=1)


converts("RNN")(_recurrent(_simple_step, 1, ["tanh"]))
converts("GRU")(_recurrent(_gated_step, 3, ["sigmoid", "tanh"]))
converts("LSTM")(_recurrent(_lstm_step, 4, ["sigmoid", "tanh", "tanh"]))
