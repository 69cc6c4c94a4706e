"""Small models of one operator each, with seeded data, scales and options. Each function gives a family of them."""

from itertools import product

import numpy as np
from flatbuffers import flexbuffers

from tests.support.tflite import Layer, Tensor, fed, packed, stored

QUANTIZED = ("int8", "uint8", "int16")
ALL = ("float32", *QUANTIZED)
SAME, VALID = 0, 1


class Draw:
    """Random tensors. Those of a quantised type span a few units around 0."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def data(self, dtype, *shape):
        if dtype in QUANTIZED:
            return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)
        if dtype.startswith("float"):
            return (self.rng.standard_normal(shape) * 2).astype(dtype)
        return self.rng.integers(*((0, 2) if dtype == "bool" else (-20, 20)), shape).astype(dtype)

    def encoding(self, dtype, span=8.0):
        if dtype not in QUANTIZED:
            return {}
        scale = np.float32(self.rng.uniform(0.5, 2) * span / 256 ** np.dtype(dtype).itemsize)
        shift = {"int8": 0, "uint8": 128}.get(dtype)
        return {"scale": scale, "zero_point": 0 if shift is None else int(self.rng.integers(-40, 40)) + shift}

    def input(self, dtype, *shape, span=8.0):
        return fed(self.data(dtype, *shape), **self.encoding(dtype, span))

    def sweep(self, dtype, positive=False):
        """An input with every number of a quantised type, or only the positive ones."""
        x = self.input(dtype, 4, 64)
        if dtype in QUANTIZED:
            x.data = np.arange(
                x.zero_point + 1 if positive else np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype=dtype
            )
        return fed(np.abs(x.data) if positive else x.data, scale=x.scale, zero_point=x.zero_point)

    def result(self, dtype, span=8.0):
        return Tensor(dtype, **self.encoding(dtype, span))

    def weights(self, dtype, *shape, axis=None):
        """With `axis`, they have a scale for each index along it."""
        if dtype == "float32":
            return stored(self.data(dtype, *shape) / 4)
        if dtype == "uint8":
            return stored(self.data(dtype, *shape), **self.encoding(dtype, 2))
        scale = self.rng.uniform(0.5, 2, () if axis is None else shape[axis]).astype("float32") / 128
        return stored(np.maximum(self.data("int8", *shape), -127), scale=scale, axis=axis or 0)

    def in_blocks(self, dtype, shape, block, zero_points=None):
        """Weights that are quantised in blocks of a shape, or in the older form, of a size along the last axis."""
        bits = int(dtype.removeprefix("u").removeprefix("int"))
        low = 0 if dtype[0] == "u" else -(2 ** (bits - 1))
        by_size = isinstance(block, int)
        counts = [-(-n // size) for n, size in zip(shape, (1, block) if by_size else block, strict=True)]
        details = {
            "scales": stored(self.rng.uniform(0.5, 2, counts) / 2**bits, "float16" if by_size else "float32"),
            "zeroPoints": stored(self.rng.integers(0, 2, counts), zero_points) if zero_points else -1,
            **({"blockSize": block} if by_size else {"blockShape": list(block)}),
        }
        return packed(self.rng.integers(low, low + 2**bits, shape), dtype, details=("Blockwise", details))

    def bias(self, x, w, count, dtype=None):
        if x.dtype == "float32":
            return stored(self.data("float32", count))
        scale = x.scale * w.scale
        return stored(
            (self.data("float32", count) / scale).astype(dtype or ("int64" if x.dtype == "int16" else "int32")),
            scale=scale,
        )

    def activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 2, 3)}

    def window(self):
        return {"padding": self.pick(SAME, VALID), "strideH": self.pick(1, 2, 3), "strideW": self.pick(1, 2)}


def like(x):
    return Tensor(x.dtype, scale=x.scale, zero_point=x.zero_point)


def fixed(dtype, scale, zero_points):
    """A result whose encoding the operator prescribes. `zero_points` is for int8, uint8 and int16."""
    if dtype not in QUANTIZED:
        return Tensor(dtype)
    return Tensor(dtype, scale=2**-15 if dtype == "int16" else scale, zero_point=zero_points[QUANTIZED.index(dtype)])


def unary(draw):
    for op in ("NEG", "SIGN", "SQUARE", "SIN", "COS", "CEIL", "FLOOR", "ROUND", "ZEROS_LIKE"):
        yield Layer(op, [fed(np.round(draw.data("float32", 40) * 4) / 4)], [Tensor()])
    for op in ("NEG", "SIGN", "ABS", "ZEROS_LIKE"):
        yield Layer(op, [draw.input("int32", 9)], [Tensor("int32")])
    yield Layer("LOGICAL_NOT", [draw.input("bool", 9)], [Tensor("bool")])
    for ops, dtypes in [
        (("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"), ("float32", "int8", "uint8")),
        (("RELU", "RELU6"), ("int16",)),
        (("ABS", "EXP", "LOG", "SQRT", "RSQRT"), ("float32", "int8", "int16")),
        (("ELU",), ("float32", "int8")),
    ]:
        for op, dtype in product(ops, dtypes):
            yield Layer(op, [draw.sweep(dtype, positive=op in ("LOG", "SQRT", "RSQRT"))], [draw.result(dtype)])
    for dtype in ALL:
        yield Layer("LOGISTIC", [draw.sweep(dtype)], [fixed(dtype, 2**-8, (-128, 0, 0))])
        yield Layer("TANH", [draw.sweep(dtype)], [fixed(dtype, 2**-7, (0, 128, 0))])
        for alpha in (0.2, -1.5):
            yield Layer("LEAKY_RELU", [draw.sweep(dtype)], [draw.result(dtype)], ("LeakyRelu", {"alpha": alpha}))
        for approximate in (False, True):
            yield Layer("GELU", [draw.sweep(dtype)], [draw.result(dtype)], ("Gelu", {"approximate": approximate}))
    for op, scale in product(("LOGISTIC", "TANH"), (2**-12, 2**-11)):
        yield Layer(op, [fed(draw.sweep("int16").data, scale=scale)], [Tensor("int16", scale=2**-15)])
    yield Layer(
        "BUCKETIZE", [draw.input("float32", 3, 9)], [Tensor("int32")], ("Bucketize", {"boundaries": [-1, 0, 2]})
    )


def binary(draw):
    def pair(dtype):
        return [draw.input(dtype, *shape) for shape in draw.pick([(3, 5, 40)] * 2, [(3, 1, 40), (5, 1)], [(), (600,)])]

    def nonzero(x, least=1):
        x.data = np.where(np.abs(x.data - float(x.zero_point)) < least, x.zero_point + least, x.data).astype(x.dtype)
        return x

    for op, dtype, _ in product(("ADD", "SUB", "MUL", "DIV"), (*ALL, "int32"), range(2)):
        x, y = pair(dtype)
        if op == "DIV":
            # For tiny quantised quotients LiteRT shifts by more than 31 bits, and gives nonsense.
            x, y = nonzero(x, {"int8": 32, "uint8": 32, "int16": 64}.get(dtype, 0)), nonzero(y)
        yield Layer(op, [x, y], [draw.result(dtype, 16)], (op.title(), draw.activation()))
    for op in ("ADD", "SUB"):
        x, y = (fed(draw.data("int16", 500), scale=scale) for scale in (2**-12, 2**-14))
        yield Layer(op, [x, y], [like(x)], (op.title(), {"potScaleInt16": True}))
        yield Layer(op, pair("int64"), [Tensor("int64")], (op.title(), {}))
    for op, dtype in product(("FLOOR_DIV", "FLOOR_MOD"), ("float32", "int32")):
        yield Layer(op, list(map(nonzero, pair(dtype))), [Tensor(dtype)])
    for dtype in ("float32", "int8", "int32"):
        yield Layer("SQUARED_DIFFERENCE", pair(dtype), [draw.result(dtype, 100)])
    for dtype in ALL[:3]:
        yield Layer("PRELU", [draw.input(dtype, 2, 9, 9, 4), draw.input(dtype, 1, 1, 4, span=1)], [draw.result(dtype)])
    for op, dtype in product(("MAXIMUM", "MINIMUM"), (*ALL, "int64")):
        x = draw.input(dtype, 4, 5)
        yield Layer(op, [x, stored(x.data[0], scale=x.scale, zero_point=x.zero_point)], [like(x)])
    for op in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        for dtype in ("float32", "int32", "int8", "uint8"):
            yield Layer(op, [draw.input(dtype, 40, 1), draw.input(dtype, 40)], [Tensor("bool")])
    for op in ("LOGICAL_AND", "LOGICAL_OR"):
        yield Layer(op, pair("bool"), [Tensor("bool")])
    yield Layer("POW", [draw.sweep("float32", positive=True), draw.input("float32", 64)], [Tensor()])
    yield Layer("POW", [draw.input("int32", 3, 2), fed(np.int32([0, 3]))], [Tensor("int32")])
    yield Layer("ATAN2", [draw.input("float32", 20), draw.input("float32", 20)], [Tensor()])
    yield Layer("BITWISE_XOR", pair("int32"), [Tensor("int32")])
    yield Layer("RIGHT_SHIFT", [draw.input("int32", 3, 4), [0, 2, 31, 40]], [Tensor("int32")])
    yield Layer("ADD_N", [draw.input("float32", 2, 3) for _ in range(3)], [Tensor()])
    for op, shape in [("SELECT", (3, 3)), ("SELECT", (3,)), ("SELECT_V2", (3,)), ("SELECT_V2", (2, 1, 1))]:
        yield Layer(
            op, [draw.input("bool", *shape), draw.input("float32", 3, 3), draw.input("float32", 3, 3)], [Tensor()]
        )


def conversions(draw):
    for source, target in [*product(("float32", "int32", "bool"), ("float32", "int64", "bool")), ("int32", "uint8")]:
        yield Layer("CAST", [draw.input(source, 12)], [Tensor(target)])
    yield Layer("CAST", [draw.input("float32", 12)], [Tensor("float16")])
    yield Layer("BITCAST", [draw.input("float32", 3)], [Tensor("int32")])
    yield Layer("BITCAST", [draw.input("int32", 3)], [Tensor("int16")])
    yield Layer("BITCAST", [fed(draw.data("uint8", 3, 4))], [Tensor("int32")])
    yield Layer("DEQUANTIZE", [draw.input("float16", 9)], [Tensor()])
    for dtype in QUANTIZED:
        yield Layer("DEQUANTIZE", [draw.sweep(dtype)], [Tensor()])
        yield Layer("QUANTIZE", [draw.input("float32", 500)], [draw.result(dtype)])
        yield Layer("QUANTIZE", [fed(np.arange(-8, 8, dtype="float32") / 4)], [Tensor(dtype, scale=0.5)])
    for source, target in [
        *product(("int8", "uint8"), repeat=2),
        ("int16", "int8"),
        ("int16", "int16"),
        ("int16", "int32"),
    ]:
        yield Layer("QUANTIZE", [draw.sweep(source)], [Tensor(target, **draw.encoding(target) or {"scale": 1e-5})])
    yield Layer("QUANTIZE", [fed(draw.data("int32", 50) * 99, scale=0.001)], [draw.result("int8")])
    per_axis = {"scale": [0.1, 0.02, 0.3], "zero_point": [3, 0, -9], "axis": 1}
    yield Layer("DEQUANTIZE", [fed(draw.data("int8", 2, 3, 4), **per_axis)], [Tensor()])
    yield Layer("QUANTIZE", [draw.input("float32", 2, 3, 4)], [Tensor("int8", shape=(2, 3, 4), **per_axis)])
    yield Layer("FAKE_QUANT", [draw.sweep("float32")], [Tensor()], ("FakeQuant", {"min": -1.1, "max": 3, "numBits": 6}))


def convolutions(draw):
    schemes = [("float32", "float32"), ("uint8", "uint8"), ("int8", "int8"), ("int16", "int8"), ("float32", "int8")]
    for (dtype, stores), round in product(schemes, range(3)):
        per_channel = stores == "int8" and round > 0
        options = draw.window() | draw.activation()
        dilated = options | {"dilationHFactor": draw.pick(1, 2), "dilationWFactor": draw.pick(1, 3)}
        x = draw.input(dtype, draw.pick(1, 2), 9, 8, 6)
        w = draw.weights(stores, 4, draw.pick(1, 3), 2, 3 if round == 2 else 6, axis=0 if per_channel else None)
        yield Layer("CONV_2D", [x, w, draw.bias(x, w, 4)], [draw.result(dtype, 60)], ("Conv2D", dilated))
        multiplier = draw.pick(1, 2)
        w = draw.weights(stores, 1, 3, 2, 6 * multiplier, axis=3 if stores == "int8" else None)
        depthwise = ("DepthwiseConv2D", dilated | {"depthMultiplier": multiplier})
        yield Layer("DEPTHWISE_CONV_2D", [x, w, draw.bias(x, w, 6 * multiplier)], [draw.result(dtype, 30)], depthwise)
        w = draw.weights(stores, 4, draw.pick(1, 3, 4), draw.pick(2, 3), 6, axis=0 if stores == "int8" else None)
        size = [
            n * step - draw.pick(0, step - 1)
            if options["padding"] == SAME
            else (n - 1) * step + taps + draw.pick(0, step - 1)
            for n, step, taps in zip((9, 8), (options["strideH"], options["strideW"]), w.shape[1:3], strict=True)
        ]
        inputs = [[x.shape[0], *size, 4], w, x, draw.bias(x, w, 4)][: draw.pick(3, 4)]
        yield Layer("TRANSPOSE_CONV", inputs, [draw.result(dtype, 60)], ("TransposeConv", options))
    # Sums that leave int32, and a narrow bias.
    x, w = (
        fed(np.full((1, 1, 1, 2000), 32767, "int16"), scale=1e-4),
        stored(np.full((1, 1, 1, 2000), 127, "int8"), scale=1e-4),
    )
    unit = {"strideH": 1, "strideW": 1}
    yield Layer("CONV_2D", [x, w, draw.bias(x, w, 1)], [Tensor("int16", scale=0.01)], ("Conv2D", unit))
    x, w = draw.input("int16", 1, 9, 9, 4), draw.weights("int8", 5, 3, 3, 4, axis=0)
    inputs = [x, w, draw.bias(x, w, 5, "int32")]
    yield Layer("CONV_2D", inputs, [draw.result("int16", 60)], ("Conv2D", unit | {"quantizedBiasType": 2}))
    for padding in (SAME, VALID):
        options = draw.window() | draw.activation() | {"padding": padding, "strideD": 2, "dilationHFactor": 2}
        x, w, bias = (
            draw.input("float32", 2, 5, 6, 7, 3),
            draw.weights("float32", 2, 3, 2, 3, 4),
            draw.input("float32", 4),
        )
        yield Layer("CONV_3D", [x, w, bias], [Tensor()], ("Conv3D", options))
        steps, spans = (2, options["strideH"], options["strideW"]), (2, 5, 2)
        size = [n * s if padding == SAME else (n - 1) * s + k for n, s, k in zip((5, 6, 7), steps, spans, strict=True)]
        inputs = [[2, *size, 4], draw.weights("float32", 2, 3, 2, 4, 3), x, bias]
        yield Layer("CONV_3D_TRANSPOSE", inputs, [Tensor()], ("Conv3D", options))


def matrix_products(draw):
    schemes = [("float32", "float32"), ("uint8", "uint8"), ("int8", "int8"), ("int16", "int8"), ("float32", "int8")]
    for (dtype, stores), round in product(schemes, range(4)):
        x, w = (
            draw.input(dtype, 3, 5, 16),
            draw.weights(stores, 20, 16, axis=0 if stores == "int8" and round > 1 else None),
        )
        options = draw.activation() | {"keepNumDims": draw.pick(False, True), "asymmetricQuantizeInputs": round % 2}
        bias = draw.pick(None, draw.bias(x, w, 20))
        yield Layer("FULLY_CONNECTED", [x, w, bias], [draw.result(dtype, 60)], ("FullyConnected", options))
    for (dtype, stores), keep in product(schemes, (False, True)):
        inputs = [draw.input(dtype, 16), draw.weights(stores, 20, 16), None]
        yield Layer("FULLY_CONNECTED", inputs, [draw.result(dtype, 60)], ("FullyConnected", {"keepNumDims": keep}))
    # Every result is a tie.
    x, w = fed(np.arange(-9, 9, dtype="int8")[:, None], scale=1.0), stored(np.int8([[1]]), scale=1.0)
    yield Layer("FULLY_CONNECTED", [x, w, None], [Tensor("int8", scale=2.0)], ("FullyConnected", {}))
    for dtype, adjoint_x, adjoint_y in product(("float32", "int8", "int16", "hybrid"), (0, 1), (0, 1)):
        shapes = (2, 1, *(8, 5)[:: 1 if adjoint_x else -1]), (3, *(6, 8)[:: 1 if adjoint_y else -1])
        options = ("BatchMatMul", {"adjX": adjoint_x, "adjY": adjoint_y, "asymmetricQuantizeInputs": adjoint_y})
        if dtype == "hybrid":
            yield Layer(
                "BATCH_MATMUL",
                [draw.input("float32", *shapes[0]), draw.weights("int8", *shapes[1])],
                [Tensor()],
                options,
            )
        else:
            yield Layer("BATCH_MATMUL", [draw.input(dtype, *s) for s in shapes], [draw.result(dtype, 200)], options)


def spatial(draw):
    for op, dtype, _ in product(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), ALL, range(2)):
        if op != "L2_POOL_2D" or dtype == "float32":
            x, size = draw.input(dtype, 2, 9, 8, 3), {"filterHeight": draw.pick(2, 3), "filterWidth": draw.pick(1, 4)}
            yield Layer(op, [x], [like(x)], ("Pool2D", draw.window() | draw.activation() | size))
    vast = {"padding": SAME, "strideH": 2, "strideW": 1, "filterHeight": 100, "filterWidth": 7}
    yield Layer("AVERAGE_POOL_2D", [draw.input("float32", 1, 5, 4, 2)], [Tensor()], ("Pool2D", vast))
    for name, dtype, (corners, centres) in product(("Bilinear", "NearestNeighbor"), ALL, [(0, 0), (1, 0), (0, 1)]):
        x, op = draw.input(dtype, 2, 5, 7, 3), "RESIZE_BILINEAR" if name == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
        options = (f"Resize{name}", {"alignCorners": corners, "halfPixelCenters": centres})
        yield Layer(op, [x, [draw.pick(1, 3, 10, 13), draw.pick(4, 14, 17)]], [like(x)], options)
    for dtype in ("float32", "int8"):
        x = draw.input(dtype, 4, 4, 6, 8)
        yield Layer("DEPTH_TO_SPACE", [x], [like(x)], ("DepthToSpace", {"blockSize": 2}))
        yield Layer("SPACE_TO_DEPTH", [x], [like(x)], ("SpaceToDepth", {"blockSize": 2}))
        yield Layer("SPACE_TO_BATCH_ND", [x, [3, 2], [[1, 1], [0, 2]]], [like(x)])
        yield Layer("BATCH_TO_SPACE_ND", [x, [2, 2], [[1, 0], [2, 1]]], [like(x)])
        x = draw.input(dtype, 4, 5, 3)
        yield Layer("SPACE_TO_BATCH_ND", [x, [2], [[1, 0]]], [like(x)])
        yield Layer("BATCH_TO_SPACE_ND", [x, [2], [[0, 1]]], [like(x)])


def reductions(draw):
    for op, dtype, _ in product(("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), (*ALL, "int32"), range(2)):
        x, axes = draw.input(dtype, 3, 2, 3, 20), draw.pick([1, 2], [-2], [0, 1, 0], 2)
        result = like(x) if op in ("REDUCE_MAX", "REDUCE_MIN") else draw.result(dtype, 8 if op == "MEAN" else 60)
        if (op, dtype) != ("REDUCE_PROD", "uint8"):
            yield Layer(op, [x, axes], [result], ("Reducer", {"keepDims": draw.pick(False, True)}))
    for op in ("REDUCE_ANY", "REDUCE_ALL"):
        yield Layer(op, [draw.input("bool", 6, 2, 3), [1]], [Tensor("bool")], ("Reducer", {}))
    for op, dtype, (index, number) in product(("Max", "Min"), ("float32", "int8"), [("int32", 2), ("int64", 4)]):
        inputs = [draw.input(dtype, 3, 40, 5), [draw.pick(1, -1)]]
        yield Layer(f"ARG_{op.upper()}", inputs, [Tensor(index)], (f"Arg{op}", {"outputType": number}))
    for exclusive, reverse in product((False, True), repeat=2):
        options = ("Cumsum", {"exclusive": exclusive, "reverse": reverse})
        yield Layer("CUMSUM", [draw.input("int32", 3, 4, 5), draw.pick(0, -2)], [Tensor("int32")], options)
    for dtype, k in [("float32", 3), ("int32", 30), ("uint8", 1)]:
        x = draw.input(dtype, 2, 50)
        yield Layer("TOPK_V2", [x, k], [like(x), Tensor("int32")])
    yield Layer("UNIQUE", [draw.input("int32", 40)], [Tensor("int32"), Tensor("int32")], ("Unique", {}))
    for dtype, depth in product(ALL, (1, 10, 300)):
        x, beta = draw.input(dtype, 6, depth, span=draw.pick(8, 60)), draw.pick(1.0, 0.7)
        yield Layer("SOFTMAX", [x], [fixed(dtype, 2**-8, (-128, 0, 0))], ("Softmax", {"beta": beta}))
        if dtype != "int16":
            yield Layer("LOG_SOFTMAX", [x], [fixed(dtype, 2**-4, (127, 255))])
            yield Layer("L2_NORMALIZATION", [x], [fixed(dtype, 2**-7, (0, 128))], ("L2Norm", {}))
    yield Layer(
        "SOFTMAX",
        [draw.input("int8", 9, 9)],
        [Tensor("int16", scale=2**-16, zero_point=-32768)],
        ("Softmax", {"beta": 1}),
    )
    for lengths in ([4, 8], [8, 4], [1, 16]):
        yield Layer("RFFT2D", [draw.input("float32", 2, 4, 8), lengths], [Tensor("complex64")])
    for op in ("COMPLEX_ABS", "REAL", "IMAG"):
        yield Layer(op, [fed(draw.data("float32", 3, 8).view("complex64"))], [Tensor()])


def shapes(draw):
    for dtype in ("float32", "int8"):
        x = draw.input(dtype, 2, 1, 4, 6)
        for op, operands, options in [
            ("RESHAPE", [[4, -1]], None),
            ("RESHAPE", [fed(np.int32([-1, 3]))], None),
            ("RESHAPE", [], ("Reshape", {"newShape": [8, 6]})),
            ("SQUEEZE", [], ("Squeeze", {})),
            ("SQUEEZE", [], ("Squeeze", {"squeezeDims": [-3]})),
            ("EXPAND_DIMS", [-1], None),
            ("TRANSPOSE", [[3, 0, -2, 1]], None),
            ("REVERSE_V2", [[2, 3]], None),
            ("BROADCAST_TO", [[2, 2, 3, 4, 6]], None),
            ("TILE", [[1, 3, 2, 1]], None),
            ("PAD", [[[0, 1], [2, 0], [0, 0], [1, 1]]], None),
            (
                "PADV2",
                [[[0, 0], [1, 1], [0, 2], [0, 0]], stored(5, dtype, scale=x.scale, zero_point=x.zero_point)],
                None,
            ),
            ("MIRROR_PAD", [[[1, 0], [0, 0], [3, 2], [0, 4]]], ("MirrorPad", {"mode": 0})),
            ("MIRROR_PAD", [[[1, 2], [1, 0], [3, 2], [0, 6]]], ("MirrorPad", {"mode": 1})),
            ("CONCATENATION", [x, x], ("Concatenation", {"axis": -2})),
            ("PACK", [x], ("Pack", {"axis": -1, "valuesCount": 2})),
        ]:
            yield Layer(op, [x, *operands], [like(x)], options)
        yield Layer("UNPACK", [x], [like(x) for _ in range(4)], ("Unpack", {"axis": -2, "num": 4}))
        yield Layer("SPLIT", [-1, x], [like(x) for _ in range(3)], ("Split", {"numSplits": 3}))
        yield Layer("SPLIT_V", [x, [1, -1, 2], 3], [like(x) for _ in range(3)], ("SplitV", {"numSplits": 3}))
        yield Layer("SHAPE", [x], [Tensor("int64")], ("Shape", {"outType": 4}))
        yield Layer("RANK", [x], [Tensor("int32")])
    parts = [fed(np.arange(256, dtype="uint8"), **draw.encoding("uint8")) for _ in range(3)]
    yield Layer("CONCATENATION", parts, [like(parts[1])], ("Concatenation", {}))
    yield Layer("FILL", [[2, 3], draw.input("float32")], [Tensor()])
    yield Layer("BROADCAST_ARGS", [[2, 1, 3], [4, 1]], [Tensor("int32")])
    yield Layer("RANGE", [fed(np.int32(9)), 1, -3], [Tensor("int32")])
    yield Layer("RANGE", [0.5, 2.0, 0.2], [Tensor()])


def indexing(draw):
    def indices(extent, *shape, dtype="int32"):
        return fed(draw.rng.integers(0, extent, shape).astype(dtype))

    for dtype in ("float32", "int8"):
        x = draw.input(dtype, 3, 4, 5, 6)
        for begin in ([1, 0, 2, 1], fed(np.int32([1, 0, 2, 1]))):
            yield Layer("SLICE", [x, begin, [2, 4, 1, 3]], [like(x)])
            yield Layer("SLICE", [x, begin, [-1, 2, -1, 3]], [like(x)])
        for begin, end, strides, masks in [
            ([0, -1, 1, 9], [2, 0, 9, -9], [1, -1, 2, -2], {}),
            ([1, 1], [2, 3], [1, 1], {"beginMask": 2, "endMask": 1}),
            ([-1, 1, 2, 0], [0, 3, 3, 0], [1, 1, 1, -1], {"shrinkAxisMask": 5, "beginMask": 8, "endMask": 8}),
            (fed(np.int32([0, 2, 0, 1])), [0, 3, 0, 2], [1] * 4, {"shrinkAxisMask": 10, "beginMask": 5, "endMask": 5}),
            ([1, 0, 0, 2], [3, 0, 0, 3], [1] * 4, {"ellipsisMask": 2, "newAxisMask": 4, "shrinkAxisMask": 8}),
            ([0, 1, 1], [0, 2, 4], [1] * 3, {"ellipsisMask": 1, "shrinkAxisMask": 2}),
            ([1, 1, 0, 2], [1, 2, 3, 2], [1] * 4, {"offset": True}),
        ]:
            yield Layer("STRIDED_SLICE", [x, begin, end, strides], [like(x)], ("StridedSlice", masks))
        for index, axis, shared in [
            (indices(3), 0, 0), (indices(6, 2, 3, dtype="int64"), -1, 0), (indices(5, 3, 2, 7), 2, 1),
            (indices(5, 3, 4, 2), 2, -1), (indices(6, 3), 3, 1),
        ]:  # fmt: skip
            yield Layer("GATHER", [x, index], [like(x)], ("Gather", {"axis": axis, "batchDims": shared}))
        for depth in (1, 2, 4):
            yield Layer("GATHER_ND", [x, indices(3, 2, 5, depth)], [like(x)])
        update = stored(draw.data(dtype, 3, 2, 5, 3), scale=x.scale, zero_point=x.zero_point)
        yield Layer("DYNAMIC_UPDATE_SLICE", [x, update, fed(np.int32([1, 1, 0, 5]))], [like(x)])
        options = ("ReverseSequence", {"seqDim": 2, "batchDim": 0})
        yield Layer(
            "REVERSE_SEQUENCE", [draw.input("float32", *x.shape), fed(np.int32([5, 0, 3]))], [Tensor()], options
        )
        yield Layer("MATRIX_DIAG", [fed(x.data)], [Tensor(dtype)])
        yield Layer("MATRIX_SET_DIAG", [fed(x.data), fed(x.data[..., 0])], [Tensor(dtype)])
    for table in (draw.weights("float32", 9, 4), draw.weights("int8", 9, 2, 4), draw.weights("int8", 9, 4, axis=0)):
        yield Layer("EMBEDDING_LOOKUP", [indices(9, 5), table], [Tensor()])
    yield Layer("SCATTER_ND", [indices(3, 12, 2), draw.input("float32", 12, 2), [3, 4, 2]], [Tensor()])
    yield Layer(
        "SPARSE_TO_DENSE",
        [fed(np.int32([[0, 1], [2, 0]])), [3, 2], [5.0, 6.0], -1.0],
        [Tensor()],
        ("SparseToDense", {}),
    )
    yield Layer("SEGMENT_SUM", [draw.input("float32", 4, 2), fed(np.int32([0, 0, 1, 2]))], [Tensor()])
    for name, dtype in product(("SUM", "PROD", "MAX", "MIN"), ("float32", "int32")):
        yield Layer(
            f"UNSORTED_SEGMENT_{name}", [draw.input(dtype, 4, 2), fed(np.int32([2, -1, 0, 2])), 4], [Tensor(dtype)]
        )
    for axis in (-1, 0, 1):
        yield Layer("ONE_HOT", [fed(np.int32([[0, -1], [2, 5]])), 3, 2.0, -1.0], [Tensor()], ("OneHot", {"axis": axis}))
    for dtype in ("bool", "int32"):
        yield Layer("WHERE", [draw.input(dtype, 4, 5)], [Tensor("int64")])


def detection(draw):
    corners = draw.rng.uniform(0, 1, (40, 4)).astype("float32")
    scores = fed(draw.rng.uniform(0, 1, 40).astype("float32"))
    index = [Tensor("int32"), Tensor("int32")]
    for limit, threshold in [(5, 0.1), (50, 0.5)]:
        yield Layer("NON_MAX_SUPPRESSION_V4", [fed(corners), scores, limit, fed(np.float32(0.2)), threshold], index)
        for sigma in (0.0, 0.5):
            inputs = [fed(corners), scores, limit, 0.4, threshold, fed(np.float32(sigma))]
            yield Layer("NON_MAX_SUPPRESSION_V5", inputs, [index[0], Tensor(), index[1]])
    for regular, repeats, background in [(False, 1, 1), (False, 2, 0), (True, 1, 1), (True, 1, 0)]:
        options = {
            "max_detections": 6, "max_classes_per_detection": repeats, "detections_per_class": 3, "num_classes": 3,
            "use_regular_nms": regular, "nms_score_threshold": 0.3, "nms_iou_threshold": 0.3,
            "y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0,
        }  # fmt: skip
        scores = fed(draw.rng.uniform(0, 1, (1, 40, 3 + background)).astype("float32"))
        inputs = [draw.input("float32", 1, 40, 4 + 2 * background), scores, stored(corners)]
        yield Layer(
            "TFLite_Detection_PostProcess", inputs, [Tensor() for _ in range(4)], bytes(flexbuffers.Dumps(options))
        )


def wide_products(draw):
    """Layers of int16 whose rounding depends on the width of their bias or their weights."""
    unit = {"strideH": 1, "strideW": 1}
    for axis in (None, 0):
        x, w = draw.input("int16", 1, 9, 9, 4), draw.weights("int8", 5, 3, 3, 4, axis=axis)
        bias, y = draw.bias(x, w, 5, "int32"), draw.result("int16", 60)
        yield Layer("CONV_2D", [x, w, bias], [y], ("Conv2D", unit))
        yield Layer("TRANSPOSE_CONV", [[1, 9, 9, 5], w, x, bias], [like(y)], ("TransposeConv", unit))
    for channels, (bias, number) in product((1, 20), [(None, 0), ("int32", 0), ("int32", 2), ("int64", 4)]):
        x = draw.input("int16", 30, 16, span=0.5)
        w = stored(draw.data("int16", 20, 16), scale=draw.rng.uniform(0.5, 2, channels).astype("float32") / 2**12)
        options = ("FullyConnected", draw.activation() | {"quantizedBiasType": number})
        biases = bias and stored(draw.data(bias, 20) << 24, scale=x.scale * w.scale)
        yield Layer("FULLY_CONNECTED", [x, w, biases], [draw.result("int16", 60)], options)
    # The product of these scales has another 15-bit multiplier in float32 than in float64.
    x, w = (
        fed(draw.data("int16", 500, 1), scale=1 + 2**-12),
        stored(np.int16([[1]]), scale=1 + 2**-12 + 2**-15 - 2**-23),
    )
    yield Layer("FULLY_CONNECTED", [x, w, None], [Tensor("int16", scale=1.0)], ("FullyConnected", {}))


def hybrid_ties(draw):
    """Inputs that lie halfway between two of the 256 levels of their range, as an image's pixels often do."""
    for low in (0, -100, -255):
        x, w = fed(np.float32([[0, 255, *np.arange(0.5, 255, 15)]]) + low), stored(np.eye(19, dtype="int8"), scale=1.0)
        yield Layer("FULLY_CONNECTED", [x, w, None], [Tensor()], ("FullyConnected", {"asymmetricQuantizeInputs": True}))


def blockwise(draw):
    def rows():
        return fed(np.int32([7, 0, 2]))

    for dtype, block, zero_points in [
        ("int4", (1, 32), None), ("int2", (2, 16), "int8"), ("uint4", (8, 1), "int32"), ("int8", (3, 24), "float32"),
        ("uint8", (1, 99), "int16"), ("int16", (4, 8), None),
    ]:  # fmt: skip
        w = draw.in_blocks(dtype, (8, 64), block, zero_points)
        yield Layer("DEQUANTIZE", [w], [Tensor()])
        yield Layer("EMBEDDING_LOOKUP", [rows(), w], [Tensor()])
        for asymmetric in (False, True):
            options = draw.activation() | {"asymmetricQuantizeInputs": asymmetric, "keepNumDims": asymmetric}
            inputs = [draw.input("float32", 2, 3, 64), w, stored(draw.data("float32", 8))]
            yield Layer("FULLY_CONNECTED", inputs, [Tensor()], ("FullyConnected", options))
        x, bias = draw.input("int8", 30, 64), stored(draw.data("int32", 8), scale=0.1)
        yield Layer("FULLY_CONNECTED", [x, w, bias], [draw.result("int8", 60)], ("FullyConnected", draw.activation()))
    for adjoint in (False, True):
        w = draw.in_blocks("int4", (2, 16, 16), (1, 1, 8) if adjoint else (1, 8, 1))
        options = ("BatchMatMul", {"adjX": adjoint, "adjY": adjoint})
        yield Layer("BATCH_MATMUL", [draw.input("int8", 2, 16, 16), w], [draw.result("int8", 60)], options)
    for dtype in ("int4", "int2"):
        yield Layer("EMBEDDING_LOOKUP", [rows(), draw.in_blocks(dtype, (8, 64), 32)], [Tensor()])


def dilations(draw):
    for dtype, factors in [("float32", [1, 3, 2]), ("int8", [2, 1, 1]), ("int64", fed(np.int32([3, 1, 2])))]:
        yield Layer("DILATE", [fed(draw.data(dtype, 2, 3, 4)), factors, fed(draw.data(dtype))], [Tensor(dtype)])
    for dtype, low, high, interior in [
        ("float32", [1, 0], [2, 3], [0, 0]), ("int32", [-1, 2], [0, -3], [2, 1]), ("int8", [-3, -2], [-1, -2], [1, 3]),
    ]:  # fmt: skip
        options = ("StablehloPad", {"edgePaddingLow": low, "edgePaddingHigh": high, "interiorPadding": interior})
        yield Layer("STABLEHLO_PAD", [fed(draw.data(dtype, 4, 5)), fed(draw.data(dtype))], [Tensor(dtype)], options)
    for function, dtype in [*product((1, 2, 3, 4), ("float32", "int32")), (5, "bool"), (6, "bool"), (5, "int8")]:
        initial = stored(function == 5 or (function < 5 and 2), dtype)
        geometry = map(np.int64, ([2, 1, 2], [1, 2, 3], [2, 1, 1]))
        options = ("ReduceWindow", {"reduceFunction": function})
        yield Layer("REDUCE_WINDOW", [fed(draw.data(dtype, 4, 5, 7)), initial, *geometry], [Tensor(dtype)], options)


def stablehlo(draw):
    for name, dtype in product(("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"), ("float32", "int32", "int8")):
        yield Layer(f"STABLEHLO_{name}", [fed(draw.data(dtype, 3, 5)) for _ in range(2)], [Tensor(dtype)])
    for dtype, index, shape, offsets, collapsed, mapped, vector, sizes, result in [
        ("float32", "int64", (2, 3, 2), [2, 3], [0], [1, 0], 2, [1, 2, 2], (2, 3, 2, 2)),
        ("int8", "int32", (2, 4), [0, 2], [1], [2, 1], 0, [3, 1, 4], (3, 4, 4)),
        ("int64", "int32", (5,), [0, 1], [2], [2], 1, [2, 4, 1], (2, 4, 5)),
        ("float32", "int32", (6, 3), [], [0, 1, 2], [0, 1, 2], 1, [1, 1, 1], (6,)),
        ("float32", "int32", (2,), [0, 1, 2], [], [0, 2], 0, [2, 2, 3], (2, 2, 3)),
    ]:
        options = {
            "offsetDims": offsets, "collapsedSliceDims": collapsed, "startIndexMap": mapped, "indexVectorDim": vector,
            "sliceSizes": sizes,
        }  # fmt: skip
        inputs = [fed(draw.data(dtype, 3, 4, 5)), fed(draw.rng.integers(-2, 7, shape).astype(index))]
        yield Layer("STABLEHLO_GATHER", inputs, [Tensor(dtype, shape=result)], ("StablehloGather", options))
    for (algorithm, length), dtype in product([(0, 2), (1, 3), (2, 2)], ("uint32", "int64")):
        # The counter is about to carry into its upper word.
        state = fed(np.uint64([draw.rng.integers(2**64, dtype=np.uint64), 2**32 - 2, 77][:length]))
        outputs = [Tensor("uint64", shape=(length,)), Tensor(dtype, shape=(3, 5))]
        yield Layer(
            "STABLEHLO_RNG_BIT_GENERATOR", [state], outputs, ("StablehloRngBitGenerator", {"algorithm": algorithm})
        )


FAMILIES = [
    unary, binary, conversions, convolutions, matrix_products, spatial, reductions, shapes, indexing, detection,
    wide_products, hybrid_ties, blockwise, dilations, stablehlo,
]  # fmt: skip
