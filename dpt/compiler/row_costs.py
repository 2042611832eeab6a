"""Estimates what each row of a batch costs, in a program whose products follow its tokens."""

from collections import Counter
from typing import NamedTuple

from dpt.ir.dims import Symbol, product, substitute, symbols_in
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FEED, FETCH
from dpt.ops.found_sizes import COUNT
from dpt.ops.linalg import PRODUCTS

_HARD_TO_WEIGH = ("attention", "convolution", "scan", "svd")
_SOURCES = ("feed", "constant")
_FOR_MASKS = ("size", "iota", "argmax", "argmin", "cumsum", "concat")


class Mask(NamedTuple):
    """Selects tokens from a padded batch."""

    program: Program
    """Reads only feeds, and fetches a count for each place in each row."""
    width: int


class RowCosts(NamedTuple):
    """The flops of a program's matrix products. Its other work is taken to follow them."""

    rows: int
    row_flops: int
    """For each row, whatever its length."""
    token_flops: dict[str | Mask, int]
    """For each token of a ragged feed, by its name, or of a mask."""

    @classmethod
    def of(cls, program: Program) -> "RowCosts | None":
        """None if the feeds do not tell."""
        if any(x.type in _HARD_TO_WEIGH or type(x.op) is not Op for x in program):  # or custom
            return None
        fixed, per_token = 0, Counter[Symbol]()
        for x, y in (operation.inputs for operation in program.of(*PRODUCTS)):
            flops = 2 * product(x.shape) * y.shape[-1]
            if isinstance(flops, int):
                fixed += flops
                continue
            tokens, *others = symbols_in(flops)
            one, two = (substitute(flops, {tokens: n}) for n in (1, 2))
            if others or two != 2 * one:
                return None
            per_token[tokens] += one
        sources = [source for tokens in per_token if (source := _source_of(program, tokens))]
        sizes = {rows for _, rows in sources}
        if len(sources) < len(per_token) or len(sizes) != 1 or not (rows := sizes.pop()):
            return None
        pairs = zip((source for source, _ in sources), per_token.values(), strict=True)
        return cls(rows, fixed // rows, dict(pairs))


def has_token_products(program: Program) -> bool:
    return any(operation.is_dynamic for operation in program.of(*PRODUCTS))


def _source_of(program: Program, tokens: Symbol) -> tuple[str | Mask, int] | None:
    """With the number of rows in its batch."""
    for feed in program.of(FEED):
        if feed.attrs.get("tokens") == tokens and feed.attrs["rows"]:
            return feed.attrs["name"], feed.attrs["samples"]
    count = program.measurers().get(tokens)
    if count and count.op is COUNT and (mask := _from_feeds(program, counts := count.inputs[0])):
        sizes = {x.output.sizes[0] for x in mask.of(FEED) if x.attrs["rows"] and x.output.shape}
        if len(sizes) == 1 and (rows := sizes.pop()) and counts.sizes[0] % rows == 0:
            return Mask(mask, counts.sizes[0] // rows), rows
    return None


def _from_feeds(program: Program, value: Value) -> Program | None:
    """What computes a value, if that is cheap and gives the same on every processor."""
    needed, operations = {value}, [Operation(FETCH, (value,), ())]
    for operation in reversed(program.operations):
        if not needed.isdisjoint(operation.outputs):
            if operation.is_dynamic or not (operation.type in _SOURCES or _is_exact(operation)):
                return None
            operations.append(operation)
            needed.update(operation.inputs)
    return Program(reversed(operations))


def _is_exact(operation: Operation) -> bool:
    op = operation.op
    is_simple = op.elementwise or op.folds or op.name in _FOR_MASKS
    return op.view or bool(is_simple and operation.output.dtype.kind in "biu")
