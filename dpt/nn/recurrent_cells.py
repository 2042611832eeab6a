"""One step of a recurrent network."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from dpt.control_flow.scan import Nest
from dpt.ir.dims import may_equal, same_shape
from dpt.nn.initializer import Constant, Uniform
from dpt.nn.layer import Layer
from dpt.nn.parameters import ParamAttr, ParamAttrLike
from dpt.ops.activations import relu, sigmoid
from dpt.ops.casting import convert
from dpt.ops.creation import full
from dpt.ops.functions import tanh
from dpt.ops.linalg import linear
from dpt.ops.slicing import split
from dpt.runtime.nesting import leaves
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Parameter, Tensor, TensorLike

_ACTIVATIONS = {"tanh": tanh, "relu": relu}


class RNNCellBase(Layer):
    """The base class of cells, which `RNN` and `BiRNN` run over sequences.

    A subclass defines `forward(inputs, states)`, which returns a step's output and the new states,
    and the property `state_shape`.

    Example:
        >>> class RunningSum(nn.RNNCellBase):
        ...     state_shape = (2,)
        ...
        ...     def forward(self, inputs, states):
        ...         return states + inputs, states + inputs
        >>> outputs, last = nn.RNN(RunningSum())(dpt.ones([1, 3, 2]))
        >>> last.tolist()
        [[3.0, 3.0]]
    """

    @property
    def state_shape(self) -> Any:
        """The shape of one sample's state, or a tuple, list or dict of such shapes."""
        raise NotImplementedError(
            f"{type(self).__name__} needs a state_shape property, or else pass initial_states."
        )

    @property
    def state_dtype(self) -> Any:
        """The states' type, or one for each. By default it is that of the parameters."""
        return next((x.dtype for _, x in self.named_parameters()), self._dtype)

    def get_initial_states(
        self,
        batch_ref: Nest,
        shape: Any = None,
        dtype: DTypeLike | Sequence[DTypeLike] | None = None,
        init_value: float = 0.0,
        batch_dim_idx: int = 0,
    ) -> Nest:
        """States for a batch, filled with one number.

        Args:
            batch_ref: A tensor that has the batch's size, or a structure whose first tensor does.
            shape: In place of `state_shape`. A leading -1 stands for the batch.
            dtype: In place of `state_dtype`.
            init_value: The number.
            batch_dim_idx: The axis of `batch_ref` that is the batch.
        """
        rows = as_tensor(next(iter(leaves(batch_ref).values()))).dims[batch_dim_idx]

        def filled(shapes: Any, types: Any) -> Nest:
            if isinstance(shapes, dict):
                keys: Any = shapes
            elif all(isinstance(size, Sequence | dict) for size in shapes) and len(shapes):
                keys = range(len(shapes))
            else:
                sizes = shapes[1:] if len(shapes) and shapes[0] == -1 else shapes
                return full([rows, *sizes], init_value, types)
            is_shared = not isinstance(types, tuple | list | dict)
            parts = {key: filled(shapes[key], types if is_shared else types[key]) for key in keys}
            return parts if isinstance(shapes, dict) else type(shapes)(parts.values())

        return filled(
            self.state_shape if shape is None else shape,
            self.state_dtype if dtype is None else dtype,
        )


class GatedCell(RNNCellBase):
    """A cell that projects its input first, which `RNN` can therefore do for all steps at once."""

    _GATES: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: ParamAttrLike = None,
        weight_hh_attr: ParamAttrLike = None,
        bias_ih_attr: ParamAttrLike = None,
        bias_hh_attr: ParamAttrLike = None,
    ) -> None:
        super().__init__()
        if min(input_size, hidden_size) < 1:
            raise ValueError(
                f"{type(self).__name__}: input_size and hidden_size must be at least 1, not "
                f"{input_size} and {hidden_size}."
            )
        self.input_size, self.hidden_size = input_size, hidden_size
        self.weight_ih = self._parameter(weight_ih_attr, input_size)
        self.weight_hh = self._parameter(weight_hh_attr, hidden_size)
        self.bias_ih = self._parameter(bias_ih_attr)
        self.bias_hh = self._parameter(bias_hh_attr)

    def _parameter(self, attr: ParamAttrLike, *columns: int) -> Parameter:
        if attr is False:  # as in Paddle, it is still there: ones, or for a bias zeros
            attr = ParamAttr(initializer=Constant(1.0 if columns else 0.0), trainable=False)
        shape, limit = [self._GATES * self.hidden_size, *columns], 1 / math.sqrt(self.hidden_size)
        return self.create_parameter(shape, attr, None, not columns, Uniform(-limit, limit))

    @property
    def state_shape(self) -> Any:
        """The shape of one sample's state."""
        return (self.hidden_size,)

    def forward(self, inputs: TensorLike, states: Nest = None) -> tuple[Tensor, Nest]:
        """Take `inputs` of shape `[batch, input_size]`, and return the output and new states."""
        x = as_tensor(inputs)
        self._check_inputs(x, "batch")
        return self._advance(self._project(x), self._checked_states(x, states))

    def _check_inputs(self, x: Tensor, *leading: str) -> None:
        if x.ndim != len(leading) + 1 or not may_equal(x.dims[-1], self.input_size):
            raise ValueError(
                f"{type(self).__name__} takes inputs of shape [{', '.join(leading)}, "
                f"{self.input_size}], not {x.shape}."
            )

    def _checked_states(self, x: Tensor, states: Nest) -> Nest:
        return self.get_initial_states(x) if states is None else self._checked_state(x, states)

    def _checked_state(self, x: Tensor, state: TensorLike) -> Tensor:
        state = as_tensor(state)
        if not same_shape(state.dims, (x.dims[0], self.hidden_size)):
            raise ValueError(
                f"{type(self).__name__} needs a state of shape {[x.shape[0], self.hidden_size]} "
                f"for this batch, not {state.shape}."
            )
        return convert(state, self.weight_hh.dtype)

    def _project(self, x: Tensor) -> Tensor:
        """The part of the gates that does not depend on the state."""
        return linear(x, self.weight_ih.T, self.bias_ih + self.bias_hh)

    def _advance(self, projected: Tensor, states: Nest) -> tuple[Tensor, Nest]:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class SimpleRNNCell(GatedCell):
    """One step of an Elman network: `h = activation(W_ih x + b_ih + W_hh h + b_hh)`.

    It takes `inputs` of shape `[batch, input_size]` and a state `h` of `[batch, hidden_size]`, by
    default zeros, and returns `(h, h)`.

    Args:
        input_size: The width of an input.
        hidden_size: The width of the state.
        activation: "tanh" or "relu".
        weight_ih_attr: For `weight_ih`, of shape `[hidden_size, input_size]`. All parameters start
            uniform within `1 / sqrt(hidden_size)` of 0. False freezes one at 1, or a bias at 0.
        weight_hh_attr: For `weight_hh`, of shape `[hidden_size, hidden_size]`.
        bias_ih_attr: For `bias_ih`, of shape `[hidden_size]`.
        bias_hh_attr: For `bias_hh`, of shape `[hidden_size]`.

    Example:
        >>> output, h = nn.SimpleRNNCell(16, 32)(dpt.randn([4, 16]))
        >>> h.shape
        [4, 32]
    """

    _GATES = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        activation: str = "tanh",
        weight_ih_attr: ParamAttrLike = None,
        weight_hh_attr: ParamAttrLike = None,
        bias_ih_attr: ParamAttrLike = None,
        bias_hh_attr: ParamAttrLike = None,
    ) -> None:
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {[*_ACTIVATIONS]}, not {activation!r}.")
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        super().__init__(input_size, hidden_size, *attrs)
        self.activation = activation

    def _advance(self, projected: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        total = projected + linear(states, self.weight_hh.T)
        h = convert(_ACTIVATIONS[self.activation](total), states.dtype)
        return h, h

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class LSTMCell(GatedCell):
    """One step of a long short-term memory.

    It takes `inputs` of shape `[batch, input_size]` and states `(h, c)`, each `[batch,
    hidden_size]` and by default zeros, and returns `(h, (h, c))`::

        i, f, g, o = split(W_ih x + b_ih + W_hh h + b_hh, 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    Args:
        input_size: The width of an input.
        hidden_size: The width of each state.
        weight_ih_attr: For `weight_ih`, of shape `[4 * hidden_size, input_size]`. The parameters
            start as `SimpleRNNCell`'s do.
        weight_hh_attr: For `weight_hh`, of shape `[4 * hidden_size, hidden_size]`.
        bias_ih_attr: For `bias_ih`, of shape `[4 * hidden_size]`.
        bias_hh_attr: For `bias_hh`, of shape `[4 * hidden_size]`.

    Example:
        >>> output, (h, c) = nn.LSTMCell(16, 32)(dpt.randn([4, 16]))
        >>> c.shape
        [4, 32]
    """

    _GATES = 4

    @property
    def state_shape(self) -> Any:
        """The shapes of one sample's `h` and `c`."""
        return (self.hidden_size,), (self.hidden_size,)

    def _checked_states(self, x: Tensor, states: Nest) -> Nest:
        if states is None:
            return self.get_initial_states(x)
        if not isinstance(states, tuple | list) or len(states) != 2:
            raise TypeError("The states of an LSTM are a pair (h, c).")
        return tuple(self._checked_state(x, state) for state in states)

    def _advance(self, projected: Tensor, states: Nest) -> tuple[Tensor, Nest]:
        h, c = states
        gates = convert(projected + linear(h, self.weight_hh.T), c.dtype)
        i, f, g, o = split(gates, 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)
        return h, (h, c)


class GRUCell(GatedCell):
    """One step of a gated recurrent unit.

    It takes `inputs` of shape `[batch, input_size]` and a state `h` of `[batch, hidden_size]`, by
    default zeros, and returns `(h, h)`::

        x_r, x_z, x_c = split(W_ih x + b_ih, 3)
        h_r, h_z, h_c = split(W_hh h + b_hh, 3)
        c = tanh(x_c + sigmoid(x_r + h_r) * h_c)
        h = c + sigmoid(x_z + h_z) * (h - c)

    Args:
        input_size: The width of an input.
        hidden_size: The width of the state.
        weight_ih_attr: For `weight_ih`, of shape `[3 * hidden_size, input_size]`. The parameters
            start as `SimpleRNNCell`'s do.
        weight_hh_attr: For `weight_hh`, of shape `[3 * hidden_size, hidden_size]`.
        bias_ih_attr: For `bias_ih`, of shape `[3 * hidden_size]`.
        bias_hh_attr: For `bias_hh`, of shape `[3 * hidden_size]`.

    Example:
        >>> output, h = nn.GRUCell(16, 32)(dpt.randn([4, 16]))
        >>> h.shape
        [4, 32]
    """

    _GATES = 3

    def _project(self, x: Tensor) -> Tensor:
        return linear(x, self.weight_ih.T, self.bias_ih)

    def _advance(self, projected: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        recurrent = linear(states, self.weight_hh.T, self.bias_hh)
        x_r, x_z, x_c = split(convert(projected, states.dtype), 3, axis=1)
        h_r, h_z, h_c = split(convert(recurrent, states.dtype), 3, axis=1)
        c = tanh(x_c + sigmoid(x_r + h_r) * h_c)
        h = c + sigmoid(x_z + h_z) * (states - c)
        return h, h
