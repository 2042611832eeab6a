"""Einstein summation, as a series of matrix products."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dpt.ir.dims import Dim, Shape, broadcast_shapes, estimate, may_equal, product
from dpt.ir.kinds import is_float
from dpt.ops.casting import convert, promote
from dpt.ops.creation import positions
from dpt.ops.linalg import matmul
from dpt.ops.logic import where
from dpt.ops.reductions import sum
from dpt.ops.shapes import broadcast_to, reshape_exactly, transpose
from dpt.tensor.tensor import Tensor, TensorLike

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"


class _Factor(NamedTuple):
    tensor: Tensor
    labels: list[str]

    def dims_of(self, labels: Sequence[str]) -> Shape:
        """1 for a label that it lacks."""
        dims = dict(zip(self.labels, self.tensor.dims, strict=True))
        return tuple(dims.get(label, 1) for label in labels)

    def arranged(self, groups: Sequence[Sequence[str]]) -> Tensor:
        """With one axis for each group of labels."""
        order = [self.labels.index(a) for group in groups for a in group if a in self.labels]
        shape = tuple(product(self.dims_of(group)) for group in groups)
        return reshape_exactly(transpose(self.tensor, order), shape)


def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """Sums of products over the axes that `equation` names, as in NumPy. Sizes of 1 broadcast.

    Example:
        >>> queries, keys = dpt.ones([2, 5, 8]), dpt.ones([2, 7, 8])
        >>> dpt.einsum("bqd,bkd->bqk", queries, keys).shape
        [2, 5, 7]
    """
    if not isinstance(equation, str) or not operands:
        raise TypeError('einsum takes an equation and then tensors: einsum("ij,jk->ik", x, y).')
    tensors = promote(*operands, at_least="i")
    terms, output = _parse(equation, tensors)
    factors = list(map(_Factor, tensors, terms))
    sizes = _sizes(equation, factors)
    factors = [_unstretched(factor, sizes) for factor in factors]
    # Axes that are merged stay sharded only by the first of them, so likely batch axes go first.
    leading = [label for term in terms for label in term[:1]]
    order = sorted(dict.fromkeys([*output, *sizes]), key=lambda label: label not in leading)

    def needed_after(*used: int) -> set[str]:
        return set(output).union(*(f.labels for i, f in enumerate(factors) if i not in used))

    def cost(pair: tuple[int, int]) -> int:
        kept = needed_after(*pair) & {label for i in pair for label in factors[i].labels}
        return estimate(product(sizes[label] for label in kept))

    factors = [_summed(factor, needed_after(i)) for i, factor in enumerate(factors)]
    while len(factors) > 1:
        i, j = min(itertools.combinations(range(len(factors)), 2), key=cost)
        factors[i] = _contracted(factors[i], factors[j], needed_after(i, j), order)
        del factors[j]
    result = factors[0].arranged([[label] for label in output])
    return result if is_float(result.dtype) else convert(result, tensors[0].dtype)


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    """A label for each axis of each operand, and for each of the result's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if not all(re.fullmatch(_TERM, text) for text in (*texts, right)):
        raise ValueError(
            f"einsum: each term of {equation!r} must be letters and at most one '...'."
        )
    spare = [x.ndim - len(text.replace("...", "")) for text, x in zip(texts, tensors, strict=False)]
    if len(texts) != len(tensors) or any(
        count < 0 or (count and "..." not in text) for text, count in zip(texts, spare, strict=True)
    ):
        raise ValueError(
            f"einsum: {equation!r} needs a term for each operand and a letter for each axis, but "
            f"the shapes are {[x.shape for x in tensors]}."
        )
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    output = _labels(right, max(spare))
    if len(set(output)) < len(output) or not set(filter(str.isalpha, right)) <= set(left):
        raise ValueError(
            f"einsum: the result of {equation!r} may have only its operands' letters, once each."
        )
    if max(spare) and "..." not in right:
        raise ValueError(f"einsum: the result of {equation!r} needs a '...' too.")
    return list(map(_labels, texts, spare)), output


def _labels(text: str, spare: int) -> list[str]:
    """The axes of an ellipsis are numbered from the last, which is how they broadcast."""
    before, _, after = text.partition("...")
    return [*before, *(f"...[{axis}]" for axis in range(-spare, 0)), *after]


def _sizes(equation: str, factors: Sequence[_Factor]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for tensor, labels in factors:
        own: dict[str, Dim] = {}
        for label, dim in zip(labels, tensor.dims, strict=True):
            known = sizes.get(label, 1)
            fits = 1 in (known, dim) or may_equal(known, dim)
            if not fits or not may_equal(own.setdefault(label, dim), dim):
                raise ValueError(
                    f"einsum: in {equation!r}, {label} has the sizes {known} and {dim}. The shapes "
                    f"are {[factor.tensor.shape for factor in factors]}."
                )
            (sizes[label],) = broadcast_shapes((known,), (dim,))
    return sizes


def _unstretched(factor: _Factor, sizes: dict[str, Dim]) -> _Factor:
    """Without the axes along which it would be broadcast, and with one size for each label."""
    x, labels = factor
    kept = [axis for axis, dim in enumerate(x.dims) if dim != 1 or sizes[labels[axis]] == 1]
    x, labels = reshape_exactly(x, tuple(x.dims[a] for a in kept)), [labels[a] for a in kept]
    # This has fed sizes compared one by one. A product would compare only those of merged axes.
    shape = tuple(sizes[label] for label in labels)
    return _Factor(x if x.dims == shape else broadcast_to(x, shape), labels)


def _summed(factor: _Factor, needed: Collection[str]) -> _Factor:
    """Along the diagonal of a repeated label, and summed over labels that nothing else has."""
    x, labels = factor
    kept = []
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) != axis:
            rows, columns = (positions(x.dims[a], x.ndim - a - 1) for a in (first, axis))
            x = where(rows == columns, x, 0)
        elif label in needed:
            kept.append(axis)
    axes = [axis for axis in range(x.ndim) if axis not in kept]
    return _Factor(sum(x, axes) if axes else x, [labels[axis] for axis in kept])


def _contracted(x: _Factor, y: _Factor, needed: Collection[str], order: Sequence[str]) -> _Factor:
    shared = [label for label in order if label in x.labels and label in y.labels]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([a for a in order if a in f.labels and a not in shared] for f in (x, y))
    labels = batch + rows + columns
    if not inner:
        apart = [[label] for label in labels]
        return _Factor(x.arranged(apart) * y.arranged(apart), labels)
    apart = [[label] for label in batch]
    z = matmul(x.arranged([*apart, rows, inner]), y.arranged([*apart, inner, columns]))
    return _Factor(reshape_exactly(z, x.dims_of(batch + rows) + y.dims_of(columns)), labels)
