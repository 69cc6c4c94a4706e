"""A network that uses everything that a `.rabbet` file can hold.

When the format's version goes up, `python -m tests.frontend.archive.specimen` adds a file of the new version, with its
outputs. The files of earlier versions are never written again.
"""

from pathlib import Path

import numpy as np

import rabbet as rb
from rabbet import nn, xp
from rabbet.frontend.archive import fields, schema
from rabbet.frontend.array import Array
from rabbet.frontend.network import Built
from rabbet.graph import Kind, Layer, Op, Quantization, Spec, dtypes, origin, weight
from tests.support import random

FOLDER = Path(__file__).parent


def apply(name, *operands, **attributes):
    values = [xp.asarray(x).value for x in operands]
    with origin([Layer(f"the {name}", name)]):
        return [Array(value) for value in Op.by_name[name].apply(*values, **attributes)]


def elementwise(x):
    """Each operator without attributes, on the first kind of operands that it takes."""
    integers = xp.astype(x * 7, dtypes.int32)
    for name, signature in schema.OPERATORS.items():
        if Op.by_name[name].kind is Kind.ELEMENTWISE and not signature.attributes and 3 not in signature.operands:
            for operand in (x + 1 if name == "acosh" else x, integers, xp.astype(x, dtypes.complex64) * (1 + 2j)):
                try:
                    yield name, apply(name, *[operand, xp.flip(operand)][: signature.operands.start])
                    break
                except rb.ModelError:
                    continue


def structural(x, levels):
    image, square, index = xp.reshape(x, (1, 2, 2, 1)), xp.reshape(x, (2, 2)), xp.astype(x > 0.5, dtypes.int64)
    gram, heads = square @ square.T + xp.eye(2, dtype=x.dtype), xp.reshape(x, (1, 2, 1, 2))
    window = {"strides": (1, 2), "padding": ((1, 0), (0, 2)), "dilation": (2, 1)}
    halves = Array(weight(random(4, 256, dtype="float16")))
    zero, pixels, codes = np.int8(-3), xp.reshape(levels, (1, 2, 2, 1)), random(2, 2, 1, 3, dtype="int8")
    cases = {
        "where": apply("where", x > 0.5, x, xp.broadcast_to(xp.asarray(np.float32(9)), (4,))),
        "bitcast": apply("bitcast", levels, dtype=dtypes.uint8),
        "broadcast": apply("broadcast", x[None], shape=(3, 4)),
        "pad": apply("pad", x, np.float32(-np.inf), padding=((1, 2),)),
        "concat": apply("concat", square, gram, axis=1),
        "gather": apply("gather", square, index, axis=1),
        "scatter": apply("scatter", x, x, index, axis=0, mode="add"),
        "reduce": apply("reduce", square, reducer="prod", axes=(1,)),
        "arg_reduce": apply("arg_reduce", square, reducer="min", axis=0),
        "cumulative": apply("cumulative", x, reducer="max", axis=0),
        "sort": apply("sort", x, axis=0),
        "fft": apply("fft", xp.astype(x, dtypes.complex64), axis=0, inverse=True),
        "conv": apply("conv", image, random(2, 2, 1, 3), groups=1, **window),
        "window_reduce": apply("window_reduce", square, reducer="sum", window=(2, 2), **window),
        "matmul": apply("matmul", x[None], xp.astype(halves, x.dtype)),
        "cholesky": apply("cholesky", gram),
        "solve": apply("solve", gram, square),
        "slogdet": apply("slogdet", square),
        # Only what does not depend on LAPACK's choice of signs and order.
        "eigh": apply("eigh", gram)[:1],
        "eig": [xp.sum(apply("eig", gram)[0])],
        "qr": [xp.abs(apply("qr", square, full=True)[1])],
        "svd": apply("svd", square, full=False)[1:2],
        "gelu": apply("gelu", x, approximate=True),
        "softmax": apply("softmax", square, axis=0),
        "layer_norm": apply("layer_norm", square, epsilon=0.25),
        "attention": apply("attention", heads, heads, heads, random(1, 1, 2, 2), scale=0.75, nan_to_zero=True),
        "banded": apply(
            "attention", heads, heads, heads, np.array([[[0, 1], [0, 2]]]), x[:1], x[0], scale=0.5, nan_to_zero=False
        ),
        "rms_norm": apply("rms_norm", square, epsilon=0.25),
        "update_slice": apply("update_slice", x, x[:2] * 2, np.array([1]), axis=0),
        "blockwise_matmul": apply(
            "blockwise_matmul",
            x[None],
            np.arange(16, dtype=np.uint8).reshape(2, 8) * 13,
            np.float32([[0.5], [2]]),
            bits=4,
            block_size=16,
            rounds=True,
        ),
        "dequantize_blocks": apply("dequantize_blocks", levels, x[:2], levels[2:], block=(2,)),
        "integer_conv": apply("integer_conv", pixels, codes, zero, zero, groups=1, **window),
        "integer_matmul": apply("integer_matmul", levels[None], codes.reshape(4, 3), zero, zero),
        "fixed_point_multiply": apply(
            "fixed_point_multiply", xp.astype(levels, dtypes.int32), np.int32([1583594044]), np.int32([-2]), roundings=2
        ),
        "quantize": apply("quantize", x, np.float32([0.01]), np.int32([3]), dtype=dtypes.uint8),
        "requantize": apply("requantize", xp.astype(levels, dtypes.int32), x, np.int32([3]), dtype=dtypes.int8),
        "dequantize": apply("dequantize", levels, x, np.int32([3])),
        "stored dequantize": [x * nn.dequantize(codes.reshape(3, 4), np.float32(0.5), 1)],
        "cond": [nn.cond(x[0] > 0.5, lambda: x * 2, lambda: x - 1)],
        "loop": [nn.while_loop(lambda y: xp.sum(y) < 20, lambda y: y * 2, x)],
    }
    yield from cases.items()
    for name in fields.DTYPES:
        stored = np.array([1, 1, 1, 1], np.float32).astype(name)
        yield name, [xp.astype(xp.where(x > 0.5, stored, stored), dtypes.complex64 if "complex" in name else x.dtype)]


def open_sizes(x):
    """`x` is a vector of any length."""
    kept = x[x > 0.5]
    boxes = xp.reshape(x, (-1, 1)) * np.float32([0, 0, 1, 1])
    yield "open", [xp.sort(kept), xp.mean(x), xp.arange((x.shape[0] + 1) // 2 * kept.shape[0]), x[-3:]]
    yield "suppress", [nn.non_max_suppression(boxes, x, 2, iou_threshold=0.5).indices]


def recipe(inputs, state):
    x, outputs = inputs["x"], {"levels out": inputs["levels"], "total": state["total"] + inputs["x"]}
    for name, results in (*elementwise(x), *structural(x, inputs["levels"]), *open_sizes(inputs["any"])):
        outputs |= {f"{name} {position}": result for position, result in enumerate(results)}
    return Built(outputs, {"total": outputs["total"]}, {"ünner/x:0": x * 3})


def network():
    levels = Spec("levels", (4,), dtypes.int8, Quantization(0.5, -3))
    per_axis = Spec("levels out", quantization=Quantization((1.0, 2.0, 3.0, 4.0), (0, 1, 2, 3), 0))
    inputs = [Spec("x", (4,), dtypes.float32), levels, Spec("any", ("length",), dtypes.float32)]
    built = rb.Network.from_recipe(recipe, inputs, [per_axis], {"total": np.float32([1, 2, 3, 4])})
    built.defaults = {"x": np.float32([0.2, 0.7, 0.4, 0.9]), "levels": np.int8([-128, 5, 77, 127])}
    built.defaults["any"], built.metadata = np.float32([0.6, 0.1, 0.9, 0.8, 0.3]), {"text": "ü", "bytes": b"\0\xff"}
    return built


def outputs(network):
    """Of the second call, so that the state counts."""
    model = rb.compile(network, ["reference"], keep=["ünner/x:0"])
    model.run({})
    return model.run({})


if __name__ == "__main__":
    path = FOLDER / f"version_{schema.VERSION}.rabbet"
    path.touch(exist_ok=False)
    network().save(path)
    results = outputs(network())
    np.savez_compressed(
        path.with_suffix(".npz"), names=list(results), **{str(i): x for i, x in enumerate(results.values())}
    )
