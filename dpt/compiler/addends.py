"""Has a matrix product add a bias or a residual as it stores, where a loop would do only that."""

from dpt.compiler.fuse import members_of
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FUSED
from dpt.ops.arithmetic import ADD
from dpt.ops.linalg import AFFINE, MATMUL
from dpt.ops.shapes import RESHAPE
from dpt.tensor import dtypes


def add_in_products(program: Program) -> Program:
    """The sum is rounded as the loop's was. The product moves to the loop's place."""
    producers, consumers = program.producers(), program.consumers()

    def leading_from_product(value: Value) -> list[Operation]:
        """The product and its reshapes, if nothing else reads them."""
        producer = producers[value]
        if len(consumers[value]) > 1:
            return []
        if producer.op is RESHAPE and (earlier := leading_from_product(producer.inputs[0])):
            return [*earlier, producer]
        return [producer] if producer.op is MATMUL and len(value.shape) == 2 else []

    def joined(loop: Operation, term: Value, addend: Value) -> list[Operation]:
        total, chain = loop.output, leading_from_product(term)
        is_dense = producers[addend].op is RESHAPE or not producers[addend].op.view
        if not (chain and is_dense and term.shape == total.shape):
            return []
        product, work = chain[0], Program()
        is_flat = total.shape == product.output.shape
        matrix = total if is_flat else product.output.replace(name=f"{total.name}.matrix")
        if addend.shape == total.shape and addend.placement == term.placement:
            if not is_flat:
                flat = matrix.replace(name=f"{addend.name}.matrix", role=None)
                addend = work.add(RESHAPE, [addend], flat, loop.source, shape=flat.shape)
        elif not addend.shape == total.shape[-1:] == matrix.shape[-1:]:
            return []
        inputs = (*product.inputs, addend)
        work.operations.append(product.replace(op=AFFINE, inputs=inputs, outputs=(matrix,)))
        if not is_flat:
            work.add(RESHAPE, [matrix], total, loop.source, shape=total.shape)
        absorbed.update(chain)
        return work.operations

    absorbed: set[Operation] = set()
    result = []
    for operation in program:
        terms = operation.inputs
        work = _only_adds(operation) and (
            joined(operation, *terms) or joined(operation, *terms[::-1])
        )
        result += work or [operation]
    return Program(operation for operation in result if operation not in absorbed)


def _only_adds(loop: Operation) -> bool:
    if loop.op is not FUSED or len(loop.inputs) != 2:
        return False
    ops = [member.op for member in members_of(loop)]
    return ops == [ADD] and loop.output.dtype == dtypes.float32
