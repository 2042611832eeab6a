"""A table of vectors, looked up by id."""

from dpt.nn.layer import Layer
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.creation import positions
from dpt.ops.embedding import embedding
from dpt.ops.logic import where
from dpt.tensor.scope import Scoped
from dpt.tensor.tensor import Parameter, Tensor, TensorLike


class Embedding(Layer):
    """`padding_idx` gives zeros. With `sparse`, the gradient consists of the rows used."""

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
            self.weight.set_value(where(is_padding, 0, self.weight))

    def forward(self, x: TensorLike) -> Tensor:
        return embedding(x, self.weight, self.padding_idx, self.sparse)

    def extra_repr(self) -> str:
        rows, width = self.weight.shape
        return f"{rows}, {width}, padding_idx={self.padding_idx}, sparse={self.sparse}"
