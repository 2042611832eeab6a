"""Keeps 16-bit values in 16 bits, where mixed precision would widen them and round them again."""

from dpt.compiler.specialize import prune
from dpt.ir.dims import product
from dpt.ir.kinds import DType, is_half
from dpt.ir.op import Op, Type
from dpt.ir.program import Block, Operation, Program, Value
from dpt.ir.structural import FETCH
from dpt.ops.arithmetic import ADD
from dpt.ops.casting import CAST
from dpt.ops.convolution import CONVOLUTION, TO_IMAGES
from dpt.ops.linalg import MIXED_MATMUL
from dpt.ops.shapes import RESHAPE, TRANSPOSE
from dpt.ops.slicing import SLICE
from dpt.tensor import dtypes

ROUNDED = Op(
    "rounded_product",
    lambda a, b, product, **attrs: Type(product.result_type([a, b], attrs).shape, a.dtype),
)
"""The op `product` of 16-bit factors, added up in float32 and then written in their type."""


def simplify_casts(program: Program) -> Program:
    """Have views see the 16 bits, and round a value once, or not at all if it was only widened."""
    result = Program()
    producers: dict[Value, Operation] = {}
    rounded: dict[tuple[Value, DType, Block | None], Value] = {}
    equals: dict[Value, Value] = {}
    fetched = {fetch.inputs[0] for fetch in program.of(FETCH)}

    def emit(operation: Operation) -> None:
        result.operations.append(operation)
        producers.update(dict.fromkeys(operation.outputs, operation))

    def rounding_of(x: Value, cast: Operation) -> Value:
        origin, half = producers[x], cast.output.dtype
        if _is_widening(origin) and origin.inputs[0].dtype == half:
            return origin.inputs[0]
        if (key := (x, half, cast.block)) not in rounded:
            rounded[key] = y = x.replace(name=f"{x.name}.{half}", dtype=half, role=None)
            if origin.op is RESHAPE and origin.is_view:
                inputs = (rounding_of(origin.inputs[0], cast),)
                emit(cast.replace(op=RESHAPE, inputs=inputs, outputs=(y,), attrs=origin.attrs))
            else:
                emit(cast.replace(inputs=(x,), outputs=(y,)))
        return rounded[key]

    def widen_after(view: Operation, cast: Operation) -> None:
        (x,), y = cast.inputs, view.output
        narrow = y.replace(name=f"{y.name}.{x.dtype}", dtype=x.dtype, role=None)
        emit(view.replace(inputs=(x,), outputs=(narrow,)))
        emit(cast.replace(inputs=(narrow,), outputs=(y,), block=view.block or cast.block))

    for operation in program:
        if not equals.keys().isdisjoint(operation.inputs):
            operation = operation.replace(inputs=tuple(equals.get(x, x) for x in operation.inputs))
        if _is_rounding(operation) and not (operation.output.role or operation.output in fetched):
            equals[operation.output] = rounding_of(operation.inputs[0], operation)
        elif _rearranges(operation) and _is_widening(cast := producers[operation.inputs[0]]):
            widen_after(operation, cast)
        else:
            emit(operation)
    return prune(result)


def round_products(program: Program) -> Program:
    """Have a product write 16 bits if its result is rounded anyway, at once or after a bias."""
    consumers = program.consumers()
    replacements: dict[Operation, list[Operation]] = {}

    def only_reader(value: Value) -> Operation | None:
        return consumers[value][0] if len(consumers[value]) == 1 else None

    def is_rounded(value: Value, half: DType) -> bool:
        reader = only_reader(value)
        return reader is not None and reader.op is CAST and reader.output.dtype == half

    for wide in program.of(MIXED_MATMUL, CONVOLUTION, TO_IMAGES):
        if not is_half(half := wide.inputs[0].dtype):
            continue
        chain = [wide.replace(op=ROUNDED, attrs={**wide.attrs, "product": wide.op})]
        originals = [wide]
        while (reader := only_reader(chain[-1].output)) and reader.op is RESHAPE:
            chain.append(reader)
            originals.append(reader)
        last = chain[-1].output
        narrow = {x.output: x.output.replace(dtype=half) for x in chain}
        if reader and is_rounded(last, half):
            narrow[last], widening = reader.output, []
            replacements[reader] = []
        elif reader and _adds_a_bias(reader, last) and is_rounded(reader.output, half):
            attrs = {"dtype": last.dtype}
            widening = [chain[-1].replace(op=CAST, inputs=(narrow[last],), attrs=attrs)]
        else:
            continue
        for original, step in zip(originals, chain, strict=True):
            inputs = tuple(narrow.get(x, x) for x in step.inputs)
            replacements[original] = [step.replace(inputs=inputs, outputs=(narrow[step.output],))]
        replacements[originals[-1]] += widening
    return Program(x for operation in program for x in replacements.get(operation, [operation]))


def _is_rounding(operation: Operation) -> bool:
    is_cast = operation.op is CAST
    return is_cast and is_half(operation.output.dtype) and operation.inputs[0].dtype.itemsize > 2


def _is_widening(operation: Operation) -> bool:
    is_cast = operation.op is CAST
    return (
        is_cast and is_half(operation.inputs[0].dtype) and operation.output.dtype == dtypes.float32
    )


def _rearranges(operation: Operation) -> bool:
    return operation.op in (RESHAPE, TRANSPOSE, SLICE) and operation.is_view


def _adds_a_bias(add: Operation, x: Value) -> bool:
    if add.op is not ADD or add.inputs[0] is not x or add.output.shape != x.shape:
        return False
    return product(add.inputs[1].shape[:-1]) == 1
