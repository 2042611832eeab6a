"""Layers that run a cell over sequences."""

import functools
from collections.abc import Callable
from typing import Any

from dpt.control_flow.scan import Nest, scan
from dpt.ir.dims import same_shape
from dpt.nn.containers import LayerList
from dpt.nn.dropout import dropout
from dpt.nn.layer import Layer
from dpt.nn.parameters import ParamAttrLike
from dpt.nn.recurrent_cells import GatedCell, GRUCell, LSTMCell, RNNCellBase, SimpleRNNCell
from dpt.ops.creation import positions
from dpt.ops.lengths import checked_lengths
from dpt.ops.logic import where
from dpt.ops.shapes import reshape_exactly, transpose, unsqueeze
from dpt.ops.slicing import concat, select, stack
from dpt.runtime.nesting import leaves, map_leaves
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Parameter, Tensor, TensorLike


class RNN(Layer):
    """Runs a cell over a batch of sequences, with `dpt.scan`.

    Args:
        cell: An `RNNCellBase`.
        is_reverse: Whether to run from the last step to the first.
        time_major: Whether sequences are `[time, batch, ...]`, and not `[batch, time, ...]`.

    Example:
        >>> outputs, h = nn.RNN(nn.GRUCell(16, 32))(dpt.randn([4, 23, 16]))
        >>> outputs.shape, h.shape
        ([4, 23, 32], [4, 32])
    """

    def __init__(
        self, cell: RNNCellBase, is_reverse: bool = False, time_major: bool = False
    ) -> None:
        super().__init__()
        self.cell, self.is_reverse, self.time_major = cell, is_reverse, time_major

    def forward(
        self,
        inputs: Nest,
        initial_states: Nest = None,
        sequence_length: TensorLike | None = None,
        **kwargs: Any,
    ) -> tuple[Nest, Nest]:
        """Return the cell's outputs at all steps, and its last states.

        Args:
            inputs: The sequences: a tensor, or a structure of them that the cell takes.
            initial_states: By default, the cell's `get_initial_states`.
            sequence_length: Integers of shape `[batch]`. A sample's states stay as they are at the
                steps beyond its length. Its outputs there are not zeroed.
            **kwargs: Passed to the cell at each step.
        """
        given = inputs, initial_states, sequence_length
        return _unroll(self.cell, *given, self.time_major, self.is_reverse, kwargs)


class BiRNN(Layer):
    """Runs one cell forward and one backward, and joins their outputs on the last axis.

    Args:
        cell_fw: The `RNNCellBase` that starts at the first step.
        cell_bw: The one that starts at the last.
        time_major: Whether sequences are `[time, batch, ...]`, and not `[batch, time, ...]`.

    Example:
        >>> layer = nn.BiRNN(nn.GRUCell(16, 32), nn.GRUCell(16, 32))
        >>> outputs, (forward, backward) = layer(dpt.randn([4, 23, 16]))
        >>> outputs.shape
        [4, 23, 64]
    """

    def __init__(
        self, cell_fw: RNNCellBase, cell_bw: RNNCellBase, time_major: bool = False
    ) -> None:
        super().__init__()
        self.cell_fw, self.cell_bw, self.time_major = cell_fw, cell_bw, time_major

    def forward(
        self,
        inputs: Nest,
        initial_states: Nest = None,
        sequence_length: TensorLike | None = None,
        **kwargs: Any,
    ) -> tuple[Nest, Nest]:
        """As `RNN.forward`, but the states given and returned are a pair: one for each cell."""
        states = (None, None) if initial_states is None else initial_states
        if not isinstance(states, tuple | list) or len(states) != 2:
            raise TypeError("BiRNN's initial_states are a pair: the states of each of its cells.")
        (ahead, last), (behind, first) = (
            _unroll(cell, inputs, own, sequence_length, self.time_major, is_reverse, kwargs)
            for cell, own, is_reverse in zip(
                (self.cell_fw, self.cell_bw), states, (False, True), strict=True
            )
        )
        return _zipped(lambda *pair: concat(pair, -1), ahead, behind), (last, first)


def _unroll(
    cell: RNNCellBase,
    inputs: Nest,
    states: Nest,
    lengths: TensorLike | None,
    time_major: bool,
    is_reverse: bool,
    options: dict[str, Any],
) -> tuple[Nest, Nest]:
    """It works batch first, since only then can a batch in shards merge with time for a product."""
    inputs = map_leaves(lambda x, _: _sequences(x, time_major), inputs)
    first = next(iter(leaves(inputs).values()))
    advance: Callable[[Nest, Nest], tuple[Nest, Nest]]
    if isinstance(cell, GatedCell) and _is_plain(cell) and not options:
        cell._check_inputs(_swapped(first, time_major), *_axis_names(time_major))
        advance, states = cell._advance, cell._checked_states(first, states)
        inputs = cell._project(inputs)
        if first.dims[1] == 1 and lengths is None:  # as in sampling, where recording would dominate
            output, states = advance(select(inputs, 1, 0), states)
            return unsqueeze(output, 0 if time_major else 1), states
    else:
        advance = functools.partial(cell, **options)
        states = cell.get_initial_states(inputs) if states is None else states

    step = functools.partial(_step, advance)
    mask = None if lengths is None else _real_steps(lengths, first)
    states, outputs = scan(step, states, (inputs, mask), reverse=is_reverse, axis=1)
    return map_leaves(lambda y, _: y if y is None else _swapped(y, time_major), outputs), states


def _step(
    advance: Callable[[Nest, Nest], tuple[Nest, Nest]],
    old: Nest,
    current: tuple[Nest, Tensor | None],
) -> tuple[Nest, Nest]:
    x, is_real = current
    output, new = advance(x, old)
    if is_real is not None:
        new = _zipped(lambda a, b: where(_aligned(is_real, a), a, b), new, old)
    return new, output


def _is_plain(cell: GatedCell) -> bool:
    """Whether calling it does nothing but project and advance."""
    has_hooks = cell._pre_hooks or cell._post_hooks
    return not has_hooks and getattr(cell.forward, "__func__", None) is GatedCell.forward


def _axis_names(time_major: bool) -> tuple[str, str]:
    return ("time", "batch") if time_major else ("batch", "time")


def _sequences(inputs: TensorLike, time_major: bool) -> Tensor:
    """Batch first."""
    x = as_tensor(inputs)
    if x.ndim < 2 or x._lengths is not None:
        given = "a ragged batch" if x._lengths is not None else f"shape {x.shape}"
        raise ValueError(
            f"A recurrent layer takes inputs of shape [{', '.join(_axis_names(time_major))}, ...], "
            f"not {given}. Pad the samples to one length, and pass sequence_length."
        )
    return _swapped(x, time_major)


def _swapped(x: Tensor, time_major: bool) -> Tensor:
    return transpose(x, [1, 0, *range(2, x.ndim)]) if time_major and x.ndim > 1 else x


def _real_steps(lengths: TensorLike, x: Tensor) -> Tensor:
    """A mask of shape [batch, time]."""
    rows, steps = x.dims[:2]
    lengths = checked_lengths(lengths, "sequence_length", rows, steps, x.dtype)
    return positions(steps) < unsqueeze(lengths, 1)


def _aligned(mask: Tensor, x: Tensor) -> Tensor:
    return reshape_exactly(mask, mask.dims + (1,) * (x.ndim - mask.ndim))


def _zipped(function: Callable[[Tensor, Tensor], Tensor], first: Nest, second: Nest) -> Nest:
    """Whatever has no partner stays as it is."""
    others = leaves(second)
    return map_leaves(
        lambda x, path: x if others.get(path) is None else function(x, others[path]), first
    )


class StackedRNN(LayerList):
    """Layers of one kind of cell, each of which reads the outputs of the one before."""

    def __init__(
        self,
        new_cell: Callable[[int], GatedCell],
        input_size: int,
        hidden_size: int,
        num_layers: int,
        direction: str,
        time_major: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        if direction not in ("forward", "bidirect", "bidirectional"):
            raise ValueError(f"direction must be 'forward' or 'bidirect', not {direction!r}.")
        if num_layers < 1 or not 0 <= dropout <= 1:
            raise ValueError(
                f"{type(self).__name__} needs num_layers of at least 1 and a dropout between 0 and "
                f"1, not {num_layers} and {dropout}."
            )
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.time_major, self.dropout = time_major, dropout
        self.num_directions = 1 if direction == "forward" else 2
        for layer in range(num_layers):
            width = hidden_size * self.num_directions if layer else input_size
            cells = [new_cell(width) for _ in range(self.num_directions)]
            self.append((RNN if len(cells) == 1 else BiRNN)(*cells, time_major=time_major))  # type: ignore[arg-type, misc]
        for alias, (cell, name) in self._aliases().items():
            setattr(self, alias, getattr(cell, name))

    def _aliases(self) -> dict[str, tuple[Layer, str]]:
        """Its own name for each parameter of its cells."""
        return {
            f"{name}_l{number}{suffix}": (cell, name)
            for number, layer in enumerate(self)
            for cell, suffix in zip(layer.children(), ("", "_reverse"), strict=False)
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        }

    def __setattr__(self, name: str, value: Any) -> None:
        """The cells compute, so a parameter that is tied to another must reach them."""
        super().__setattr__(name, value)
        if isinstance(value, Parameter) and (owner := self._aliases().get(name)):
            setattr(*owner, value)

    def forward(
        self,
        inputs: TensorLike,
        initial_states: Nest = None,
        sequence_length: TensorLike | None = None,
    ) -> tuple[Tensor, Nest]:
        """Return the last layer's outputs at all steps, and every layer's last states.

        Args:
            inputs: Of shape `[batch, time, input_size]`, or time first with `time_major`.
            initial_states: `h`, or for an LSTM `(h, c)`, each of shape `[num_layers * directions,
                batch, hidden_size]`. By default they are zeros.
            sequence_length: Integers of shape `[batch]`. Steps beyond a sample's length leave its
                states as they are, and give outputs of zero.

        Returns:
            Outputs of shape `[batch, time, directions * hidden_size]`, or time first with
            `time_major`, and states in the form of `initial_states`.
        """
        if lost := [name for name in self._aliases() if vars(self).get(name) is None]:
            raise ValueError(
                f"{lost[0]} is no longer a parameter, but the cell that uses it would not notice. "
                "Change the cell, as in weight_norm(lstm[0].cell, 'weight_hh')."
            )
        batch_first = _sequences(inputs, self.time_major)
        x = _swapped(batch_first, self.time_major)
        mask = None
        if sequence_length is not None:
            mask = _swapped(_real_steps(sequence_length, batch_first), self.time_major)
            x = where(_aligned(mask, x), x, 0)  # padding may hold anything, even NaN
        states, lasts = self._states_by_cell(initial_states, batch_first), []
        for number, layer in enumerate(self):
            if number and self.dropout:
                x = dropout(x, self.dropout, training=self.training)
            if self.num_directions == 1:
                x, last = layer(x, states[number], sequence_length)
                lasts.append(last)
            else:
                x, pair = layer(x, states[2 * number : 2 * number + 2], sequence_length)
                lasts += pair
        x = x if mask is None else where(_aligned(mask, x), x, 0)
        is_pair = isinstance(lasts[0], tuple)
        return x, tuple(map(stack, zip(*lasts, strict=True))) if is_pair else stack(lasts)

    def _states_by_cell(self, states: Nest, x: Tensor) -> list[Nest]:
        count = self.num_layers * self.num_directions
        if states is None:
            return [None] * count

        def unstacked(state: TensorLike) -> list[Tensor]:
            state = as_tensor(state)
            if not same_shape(state.dims, (count, x.dims[0], self.hidden_size)):
                raise ValueError(
                    f"{type(self).__name__} needs initial states of shape [num_layers * "
                    f"directions, batch, hidden_size], here {[count, x.shape[0], self.hidden_size]}"
                    f", but got {state.shape}."
                )
            return [select(state, 0, cell) for cell in range(count)]

        if isinstance(self, LSTM) and isinstance(states, tuple | list):
            return list(zip(*map(unstacked, states), strict=True))
        return unstacked(states)

    def flatten_parameters(self) -> None:
        """Do nothing, since dpt needs no special layout of the weights."""

    def extra_repr(self) -> str:
        return (
            f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}, "
            f"time_major={self.time_major}, dropout={self.dropout}"
        )


class SimpleRNN(StackedRNN):
    """An Elman network of one or more layers. `SimpleRNNCell` has its equation.

    It takes the arguments of `LSTM`, and `activation`, which is "tanh" or "relu". Its state is one
    tensor.

    Example:
        >>> outputs, h = nn.SimpleRNN(16, 32, num_layers=2)(dpt.randn([4, 23, 16]))
        >>> outputs.shape, h.shape
        ([4, 23, 32], [2, 4, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        activation: str = "tanh",
        weight_ih_attr: ParamAttrLike = None,
        weight_hh_attr: ParamAttrLike = None,
        bias_ih_attr: ParamAttrLike = None,
        bias_hh_attr: ParamAttrLike = None,
    ) -> None:
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        layout = input_size, hidden_size, num_layers, direction, time_major, dropout
        super().__init__(lambda n: SimpleRNNCell(n, hidden_size, activation, *attrs), *layout)


class LSTM(StackedRNN):
    """A long short-term memory of one or more layers. `LSTMCell` has its equations.

    Its parameters are `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0` and `bias_hh_l0`, and so on for
    each layer, with `_reverse` at the end for the backward direction.

    Args:
        input_size: The width of an input.
        hidden_size: The width of each state.
        num_layers: How many layers are stacked.
        direction: "forward", or "bidirect" or "bidirectional" for both directions.
        time_major: Whether sequences are `[time, batch, ...]`, and not `[batch, time, ...]`.
        dropout: The probability of dropout between layers, in training.
        weight_ih_attr: For each cell's `weight_ih`.
        weight_hh_attr: For each cell's `weight_hh`.
        bias_ih_attr: For each cell's `bias_ih`.
        bias_hh_attr: For each cell's `bias_hh`.

    Example:
        >>> lstm = nn.LSTM(16, 32, num_layers=2, direction="bidirect")
        >>> outputs, (h, c) = lstm(dpt.randn([4, 23, 16]), sequence_length=[23, 5, 9, 1])
        >>> outputs.shape, h.shape
        ([4, 23, 64], [4, 4, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: ParamAttrLike = None,
        weight_hh_attr: ParamAttrLike = None,
        bias_ih_attr: ParamAttrLike = None,
        bias_hh_attr: ParamAttrLike = None,
    ) -> None:
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        layout = input_size, hidden_size, num_layers, direction, time_major, dropout
        super().__init__(lambda width: LSTMCell(width, hidden_size, *attrs), *layout)


class GRU(StackedRNN):
    """A gated recurrent unit of one or more layers. `GRUCell` has its equations.

    It takes the arguments of `LSTM`. Its state is one tensor.

    Example:
        >>> outputs, h = nn.GRU(16, 32, num_layers=2)(dpt.randn([4, 23, 16]))
        >>> outputs.shape, h.shape
        ([4, 23, 32], [2, 4, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: ParamAttrLike = None,
        weight_hh_attr: ParamAttrLike = None,
        bias_ih_attr: ParamAttrLike = None,
        bias_hh_attr: ParamAttrLike = None,
    ) -> None:
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        layout = input_size, hidden_size, num_layers, direction, time_major, dropout
        super().__init__(lambda width: GRUCell(width, hidden_size, *attrs), *layout)
