"""A table of vectors, looked up by id."""

from dpt.nn.layer import Layer
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.creation import positions
from dpt.ops.embedding import embedding
from dpt.ops.logic import where
from dpt.tensor.scope import Scoped
from dpt.tensor.tensor import Parameter, Tensor, TensorLike


class Embedding(Layer):
    """A table of vectors, which turns integer ids of shape [...] into [..., embedding_dim].

    Args:
        num_embeddings: The number of rows. Ids go from 0 to one less.
        embedding_dim: The size of each row.
        padding_idx: An id that gives zeros, and whose row gets no gradient.
        sparse: Whether the gradient consists of the rows used, which suits a large table.
        weight_attr: A `ParamAttr` or an initializer for the weight.

    Attributes:
        weight: [num_embeddings, embedding_dim].

    Example:
        >>> nn.Embedding(1000, 16)(dpt.to_tensor([[4, 9, 0]])).shape
        [1, 3, 16]
    """

    weight: Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        sparse: bool = False,
        weight_attr: ParamAttrLike = None,
    ) -> None:
        super().__init__()
        if num_embeddings < 1 or embedding_dim < 1:
            raise ValueError(
                f"Embedding needs positive sizes, not {num_embeddings} and {embedding_dim}."
            )
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(
                f"padding_idx {padding_idx} is outside a table of {num_embeddings} rows."
            )
        self.padding_idx, self.sparse = padding_idx, sparse
        self.weight = self.create_parameter([num_embeddings, embedding_dim], weight_attr)
        if padding_idx is not None and not isinstance(self.weight._data, Scoped):
            is_padding = positions(num_embeddings, 1) == padding_idx % num_embeddings
            self.weight.set_value(where(is_padding, 0, self.weight.detach()))

    def forward(self, x: TensorLike) -> Tensor:
        return embedding(x, self.weight, self.padding_idx, self.sparse)

    def extra_repr(self) -> str:
        rows, width = self.weight.shape
        return f"{rows}, {width}, padding_idx={self.padding_idx}, sparse={self.sparse}"
