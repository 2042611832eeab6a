"""Builds small ONNX models from the standard's text form."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import dpt


def build(text, opset=17, producer="", **weights):
    """A weight is an array, or the shape of a random one. In its name, __ stands for a dot."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model, generator = onnx.parser.parse_model(header + text), np.random.default_rng(0)
    model.producer_name = producer
    for name, given in weights.items():
        is_shape = isinstance(given, list)
        array = generator.normal(0, 0.5, given).astype("float32") if is_shape else np.asarray(given)
        model.graph.initializer.append(numpy_helper.from_array(array, name.replace("__", ".")))
    for node in model.graph.node:
        node.input[:] = [name.replace("__", ".") for name in node.input]
    return model


def load(model, folder, **options):
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return dpt.onnx.load(path, **options)


def run_in_onnxruntime(model, *inputs):
    """`model` is a ModelProto or a path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, {x.name: y for x, y in zip(session.get_inputs(), inputs, strict=True)})


def encoder():
    """A block of a transformer with a tied head, in the manner of PyTorch's older exporter."""
    weights = {
        "embed__weight": [11, 8],
        "places__weight": [16, 8],
        "query__bias": [8],
        "norm__weight": [8],
        "norm__bias": [8],
        "matrix": [8, 8],
        "out__weight": [8, 8],
        "out__bias": [8],
        "positions": np.arange(16)[None],
        "epsilon": np.float32(1e-5),
        "causal": np.triu(np.full((16, 16), -1e9, "float32"), 1),
    }
    text = """encoder (int64[N, T] ids, int64[N, T] mask) => (float[N, T, 11] logits) {
        zero = Constant<value_ints=[0]>()   one = Constant<value_ints=[1]>()
        two = Constant<value_ints=[2]>()    rest = Constant<value_ints=[-1]>()
        f1 = Constant<value_float=1.0>()    f2 = Constant<value_float=2.0>()
        f05 = Constant<value_float=0.5>()   root = Constant<value_float=1.4142135>()
        lowest = Constant<value_float=-1e30>()
        shape = Shape(ids)  batch = Gather(shape, zero)  length = Slice(shape, one, two)
        used = Slice(positions, zero, length, one)
        words = Gather(embed__weight, ids)  places = Gather(places__weight, used)
        x = Add(words, places)

        mean = ReduceMean<axes=[-1]>(x)  centered = Sub(x, mean)  squares = Pow(centered, f2)
        variance = ReduceMean<axes=[-1]>(squares)  safe = Add(variance, epsilon)
        deviation = Sqrt(safe)  standard = Div(centered, deviation)
        scaled = Mul(standard, norm__weight)  normal = Add(scaled, norm__bias)

        product = MatMul(normal, matrix)  query = Add(query__bias, product)
        split = Concat<axis=0>(batch, length, two, rest)  heads = Reshape(query, split)
        q = Transpose<perm=[0, 2, 1, 3]>(heads)  k = Transpose<perm=[0, 2, 3, 1]>(heads)
        scores = MatMul(q, k)
        thin = Concat<axis=0>(batch, one, one, rest)  row = Reshape(mask, thin)
        asked = Concat<axis=0>(batch, rest, length, length)  keeps = Equal(asked, rest)
        wide = Where(keeps, one, asked)  square = Expand(row, wide)  real = Cast<to=1>(square)
        padding = Sub(f1, real)  penalty = Mul(padding, lowest)
        starts = Concat<axis=0>(zero, zero)  ends = Concat<axis=0>(length, length)
        future = Slice(causal, starts, ends)  masked = Sum(scores, penalty, future)
        shares = Softmax<axis=-1>(masked)  mixed = MatMul(shares, q)
        joined = Transpose<perm=[0, 2, 1, 3]>(mixed)
        tokens = Mul(batch, length)  flat = Concat<axis=0>(tokens, rest)
        rows = Reshape(joined, flat)  h = Gemm<transB=1>(rows, out__weight, out__bias)

        inner = Div(h, root)  erf = Erf(inner)  gate = Add(erf, f1)
        gated = Mul(h, gate)  active = Mul(gated, f05)
        back = Concat<axis=0>(shape, rest)  y = Reshape(active, back)
        logits = MatMul(y, head)
    }"""
    model = build(text, **weights)
    table = numpy_helper.to_array(model.graph.initializer[0])
    model.graph.initializer.append(numpy_helper.from_array(table.T.copy(), "head"))
    return model


def tokens(batch=5, length=6):
    generator = np.random.default_rng(batch)
    lengths = generator.integers(1, length + 1, (batch, 1))
    return generator.integers(0, 11, (batch, length)), (np.arange(length) < lengths).astype("int64")


def vision():
    text = """vision (float[N, 2, H, W] x) => (float[N, 3] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, conv__weight, conv__bias)
        b = BatchNormalization(a, bn__weight, bn__bias, bn__mean, bn__variance)
        c = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(b)
        d = ConvTranspose<strides=[2, 2], pads=[1, 0, 0, 1]>(c, up__weight)
        e = Resize<mode="linear">(d, , scales)
        shape = Shape(x)  front = Shape<end=2>(e)  back = Shape<start=2>(x)
        sizes = Concat<axis=0>(front, back)
        f = Resize<mode="nearest", nearest_mode="floor">(e, , , sizes)
        g = Concat<axis=1>(f, b)  h = Pad<mode="reflect">(g, pads)  i = Tanh(h)
        j = GlobalAveragePool(i)  k = Flatten(j)  y = Gemm(k, fc__weight, fc__bias)
    }"""
    weights = {
        "conv__weight": [4, 2, 3, 3],
        "conv__bias": [4],
        "up__weight": [4, 2, 3, 3],
        "bn__weight": [4],
        "bn__bias": [4],
        "bn__mean": [4],
        "fc__weight": [6, 3],
        "bn__variance": np.float32([1, 2, 3, 4]),
        "scales": np.float32([1, 1, 2, 1.5]),
        "pads": np.array([0, 0, 1, 0, 0, 0, 2, 1]),
        "fc__bias": [3],
    }
    return build(text, **weights)


def images(batch=5, height=6, width=7):
    return (np.random.default_rng(0).normal(size=(batch, 2, height, width)).astype("float32"),)


def recurrent():
    text = """recurrent (float[N, T, 3] x, int32[N] lengths) => (float[N, 4] y) {
        steps = Transpose<perm=[1, 0, 2]>(x)
        a = LSTM<hidden_size=2, direction="bidirectional">(steps, w, r, b, lengths, , , p)
        both = Transpose<perm=[0, 2, 1, 3]>(a)
        merge = Constant<value_ints=[0, 0, -1]>()  c = Reshape(both, merge)
        d, last = GRU<hidden_size=4, linear_before_reset=1>(c, gw, gr, gb, lengths)
        first = Constant<value_ints=[0]>()  y = Squeeze(last, first)
    }"""
    weights = {"w": [2, 8, 3], "r": [2, 8, 2], "b": [2, 16], "p": [2, 6]}
    return build(text, **weights, gw=[1, 12, 4], gr=[1, 12, 4], gb=[1, 24])


def sequences(batch=5, length=4):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(batch, length, 3)).astype("float32")
    return x, generator.integers(1, length + 1, batch).astype("int32")


MODELS = {
    "encoder": (encoder, tokens),
    "vision": (vision, images),
    "recurrent": (recurrent, sequences),
}
