"""Computes a product as it will be read, where only its transpose is wanted."""

from dpt.compiler.specialize import prune
from dpt.ir.program import Operation, Program, Value
from dpt.ops.linalg import MATMUL
from dpt.ops.shapes import TRANSPOSE

_SWAP = {"perm": (1, 0)}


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
