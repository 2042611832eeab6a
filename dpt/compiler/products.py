"""Rewrites matrix products into forms that read and write less."""

from dpt.compiler.specialize import prune
from dpt.ir.program import Operation, Program, Value
from dpt.ops.arithmetic import ADD
from dpt.ops.linalg import MATMUL
from dpt.ops.shapes import RESHAPE, TRANSPOSE
from dpt.ops.slicing import CONCAT

_SWAP = {"perm": (1, 0)}
_FEWEST_TERMS = 4


def turn_products(program: Program) -> Program:
    """(a b)' is b' a'. The gradient of a weight that is used transposed then lies as it does."""
    producers, consumers = program.producers(), program.consumers()
    result = Program()

    def swapped(value: Value, source: str) -> Value:
        turned = value.replace(name=f"{value.name}.T", shape=value.shape[::-1], role=None)
        return result.add(TRANSPOSE, [value], turned, source, **_SWAP)

    def is_turned_product(operation: Operation) -> bool:
        if operation.op is not TRANSPOSE or operation.attrs != _SWAP or operation.is_dynamic:
            return False
        product = producers[operation.inputs[0]]
        return product.op is MATMUL and len(consumers[product.output]) == 1

    for operation in program:
        if is_turned_product(operation):
            product = producers[operation.inputs[0]]
            factors = tuple(swapped(x, product.source) for x in product.inputs[::-1])
            operation = product.replace(inputs=factors, outputs=operation.outputs)
        result.operations.append(operation)
    return prune(result)


def join_products(program: Program) -> Program:
    """A sum of shallow products x' g becomes one deep product.

    That is the gradient of a weight that an unrolled loop uses at each step. Alone, each term would
    read and write all of the sum for the sake of a few rows.
    """
    sums, result = _sums_of_products(program), Program()

    def stacked(parts: list[Value], name: str, source: str) -> Value:
        """Side by side and then reshaped, which keeps a shard's rows together."""
        (rows, width), count, dtype = parts[0].sizes, len(parts), parts[0].dtype
        wide = Value(f"{name}.wide", (rows, count * width), dtype)
        tall = Value(name, (rows * count, width), dtype)
        result.add(CONCAT, parts, wide, source, axis=1)
        return result.add(RESHAPE, [wide], tall, source, shape=tall.shape)

    for operation in program:
        if operation.op is ADD and (terms := sums.get(operation.output)):
            name, source = operation.output.name, operation.source
            x = stacked([x for x, _ in terms], f"{name}.x", source)
            g = stacked([g for _, g in terms], f"{name}.g", source)
            turned = Value(f"{x.name}.T", x.shape[::-1], x.dtype)
            result.add(TRANSPOSE, [x], turned, source, **_SWAP)
            operation = operation.replace(op=MATMUL, inputs=(turned, g))
        result.operations.append(operation)
    return prune(result) if sums else program


def _sums_of_products(program: Program) -> dict[Value, list[tuple[Value, Value]]]:
    """Each one's pairs of x and g, which are all of one shape."""
    producers, consumers = program.producers(), program.consumers()
    sums: dict[Value, list[tuple[Value, Value]]] = {}

    def terms_of(value: Value) -> list[tuple[Value, Value]]:
        product = producers[value]
        if len(consumers[value]) > 1 or product.is_dynamic:
            return []
        if product.op is not MATMUL or product.block:  # a recomputed block is not to keep its x
            return sums.get(value, [])
        turn, g = producers[product.inputs[0]], product.inputs[1]
        if turn.op is not TRANSPOSE or turn.attrs != _SWAP:
            return []
        rows, (m, n) = g.sizes[0], value.sizes
        return [(turn.inputs[0], g)] if 0 < rows * (m + n) <= m * n else []

    for addition in program.of(ADD):
        left, right = map(terms_of, addition.inputs)
        if left and right and [x.shape for x in left[0]] == [x.shape for x in right[0]]:
            sums[addition.output] = left + right
            for x in addition.inputs:
                sums.pop(x, None)
    return {total: terms for total, terms in sums.items() if len(terms) >= _FEWEST_TERMS}
