"""Operators against ONNX Runtime, with the options and the old opsets that ONNX's own cases leave out."""

from itertools import product

import numpy as np
import pytest

import rabbet as rb
from tests.support import random
from tests.support.onnx_models import MICROSOFT, assert_agrees, compiled, one_node


def floats(*numbers):
    return np.array(numbers, np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def case(op, *inputs, **options):
    return pytest.param(op, inputs, options, id=op)


IMAGE = random(2, 4, 7, 6)


def convolutions():
    paddings = [{"pads": [0, 2, 1, 0]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"auto_pad": "VALID"}]
    for padding, group, strides in product(paddings, [1, 2], [[1, 1], [2, 3]]):
        yield case("Conv", IMAGE, random(6, 4 // group, 3, 2), random(6), group=group, strides=strides, **padding)
        yield case(
            "ConvTranspose", IMAGE, random(4, 3, 3, 4), random(3 * group), group=group, strides=strides, **padding
        )
    for strides, dilations in product([[1, 2], [3, 2], [4, 5]], [[1, 1], [2, 3]]):
        extras = [n - 1 for n in strides]
        options = {"strides": strides, "dilations": dilations, "pads": [3, 0, 1, 2], "output_padding": extras}
        yield case("ConvTranspose", IMAGE, random(4, 1, 3, 2), random(4), group=4, **options)
    for size, padding in product([[14, 12], [15, 13], [16, 14], [12, 10]], ["NOTSET", "SAME_UPPER"]):
        yield case("ConvTranspose", IMAGE, random(4, 2, 3, 3), strides=[2, 2], output_shape=size, auto_pad=padding)
    yield case("ConvTranspose", random(1, 3, 9), random(3, 2, 16), strides=[8], pads=[4, 4], fed=2)
    yield case("ConvTranspose", random(1, 2, 3, 4, 2), random(2, 2, 2, 3, 1), strides=[2, 1, 3])
    for padding, ceil_mode in product(paddings, [0, 1]):
        window = {"kernel_shape": [3, 3], "strides": [2, 3], "ceil_mode": ceil_mode, **padding}
        yield case("MaxPool", IMAGE, outputs=2, **window)
        yield case("MaxPool", IMAGE, outputs=2, storage_order=1, **window)
        yield case("AveragePool", IMAGE, **window)
        yield case("LpPool", IMAGE, p=3, **window)
    yield case("MaxPool", random(1, 2, 5, 5, dtype="int8"), kernel_shape=[2, 2], dilations=[2, 1], pads=[1, 1, 1, 1])


def long_windows():
    """Each is longer than the image's height, and by less than a stride."""
    windows = [{}, {"auto_pad": "VALID"}, {"pads": [1, 1, 0, 0]}, {"ceil_mode": 1}, {"dilations": [1, 2]}]
    for window in ({"kernel_shape": [9, 2], "strides": [3, 2], **more} for more in windows):
        yield case("MaxPool", IMAGE, outputs=2, **window)
        yield case("LpPool", IMAGE, **window)
        yield case("AveragePool", IMAGE, **window)
        for opset in [19] if "dilations" in window else [11, 19]:
            yield case("AveragePool", IMAGE, count_include_pad=1, opset=opset, **window)
    yield case("MaxPool", IMAGE, kernel_shape=[5, 2], dilations=[2, 1], strides=[3, 1])
    yield case("MaxPool", IMAGE, kernel_shape=[9, 2], strides=[2, 2])
    yield case("AveragePool", random(1, 2, 2, 3, 1), kernel_shape=[3, 4, 2], strides=[3, 4, 2])


def open_slices():
    for dtype, step, start in product([np.int32, np.int64], [-1, -2, 2], [-1, 3, -99]):
        yield case("Slice", IMAGE, *(dtype([n]) for n in (start, np.iinfo(dtype).max, 2, step)))
    for end in (2**31 - 1, 2**31 - 2, -(2**63)):
        yield case("Slice", IMAGE, ints(-1), ints(end), ints(3), ints(-1), fed=3)


def experimental():
    yield case("Affine", IMAGE, alpha=2.0, beta=-1.5, opset=7)
    yield case("Scale", IMAGE, scale=0.3, opset=7)
    yield case("ScaledTanh", IMAGE, alpha=2.0, beta=0.5, opset=7)
    yield case("ParametricSoftplus", IMAGE * 50, alpha=2.0, beta=1.5, opset=7)
    yield case("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0], opset=7)
    yield case("Crop", IMAGE, border=[1, 2, 3, 0], opset=7)
    yield case("Crop", IMAGE, border=[1, 2, 3, 0], scale=[3, 4], opset=9)
    yield case("DynamicSlice", IMAGE, ints(1, -3), ints(99, -1), opset=9, fed=3)
    yield case("DynamicSlice", IMAGE, ints(1, -3), ints(99, -1), ints(3, 2), opset=9)
    for across, normalize in product([0, 1], [0, 1]):
        yield case("MeanVarianceNormalization", IMAGE, across_channels=across, normalize_variance=normalize, opset=8)
    yield case("MeanVarianceNormalization", IMAGE, opset=7)


def integer_masks():
    heads = random(1, 2, 3, 4)
    # With a mask of bytes, ONNX Runtime loses the causal one.
    for dtype, causal in [("int8", 0), ("uint8", 0), *product(["int32", "int64"], [0, 1])]:
        yield case("Attention", heads, -heads, heads, np.tri(3, dtype=dtype) * 3, is_causal=causal, opset=23, fed=4)
    yield case("Attention", heads, -heads, heads, np.int32([[1], [0], [-2]]), opset=23)


def resizes():
    conventions = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    targets = [(floats(1, 1, 2, 2),), (floats(1, 1, 0.6, 1.7),), (None, ints(2, 4, 1, 9))]
    for convention, target, mode in product(conventions, targets, ["nearest", "linear", "cubic"]):
        yield case("Resize", IMAGE, None, *target, mode=mode, coordinate_transformation_mode=convention)
    for rounding in ["floor", "ceil", "round_prefer_ceil"]:
        yield case("Resize", IMAGE, None, floats(1, 1, 1.5, 0.5), nearest_mode=rounding)
    for mode in ["linear", "cubic"]:
        yield case("Resize", IMAGE, None, None, ints(2, 4, 3, 4), mode=mode, antialias=1, exclude_outside=1)
    for mode in ["nearest", "linear"]:
        yield case("Resize", IMAGE, floats(1, 1, 0.6, 2.5), mode=mode, opset=10)
        yield case("Upsample", IMAGE, floats(1, 1, 2, 1.5), mode=mode, opset=9)
        yield case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 3.0], mode=mode, opset=7)
    yield case(
        "Resize",
        IMAGE,
        floats(),
        floats(),
        ints(2, 4, 9, 9),
        opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    )
    yield case("Resize", random(1, 1, 3, 3, dtype="uint8"), None, floats(1, 1, 2, 3))


def samplers():
    for mode, padding, corners in product(["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], [0, 1]):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield case("GridSample", IMAGE, 2 * random(2, 3, 5, 2), opset=20, fed=2, **options)
    for batch, extents, corners in product([1, 2], [[3, 4], [2, 5, 3]], [0, 1]):
        theta = random(batch, len(extents), len(extents) + 1)
        yield case("AffineGrid", theta, ints(batch, 3, *extents), align_corners=corners, opset=20)
    rois = floats([0, 1, 11, 9], [-4, 3, 5, 20], [2, 2, 2.5, 2.2])
    for mode, ratio, opset in product(["avg", "max"], [0, 2], [10, 16]):
        options = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3, "spatial_scale": 0.5}
        yield case("RoiAlign", IMAGE, rois, ints(1, 0, 1), opset=opset, fed=3, **options)
    yield case("MaxRoiPool", IMAGE, np.c_[floats(1, 0, 1), rois], pooled_shape=[2, 3], spatial_scale=0.5, fed=2)
    operands = random(6, 2, 2, 2), random(2, 16, 4, 5), random(6), random(2, 8, 4, 5)
    yield case("DeformConv", IMAGE, *operands, group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 0, 0], fed=5)
    boxes, scores = np.abs(random(2, 30, 4)), random(2, 3, 30)
    for centred in [0, 1]:
        yield case(
            "NonMaxSuppression", boxes, scores, ints(2**62), floats(0.3), floats(0.1), center_point_box=centred, fed=5
        )


def recurrences():
    lengths = np.array([5, 2, 4], np.int32)
    for (op, gates), direction in product(
        [("RNN", 1), ("GRU", 3), ("LSTM", 4)], ["forward", "reverse", "bidirectional"]
    ):
        ways = 1 + (direction == "bidirectional")
        inputs = random(5, 3, 2), random(ways, 4 * gates, 2), random(ways, 4 * gates, 4), random(ways, 8 * gates)
        options = {"hidden_size": 4, "direction": direction, "outputs": 2 + (op == "LSTM")}
        state = random(ways, 3, 4)
        yield case(op, *inputs, lengths, state, fed=6, **options)
        yield case(op, inputs[0][:1], *inputs[1:], clip=0.7, **options)
        if op == "GRU":
            yield case(op, *inputs, None, state, linear_before_reset=1, **options)
        if op == "LSTM":
            yield case(op, *inputs, None, state, -state, random(ways, 12), input_forget=1, **options)
            functions = {"activations": ["HardSigmoid", "Softsign", "LeakyRelu"] * ways}
            parameters = {"activation_alpha": [0.3, 0.1] * ways, "activation_beta": [0.4] * ways}
            yield case(op, *inputs, **functions, **parameters, **options)


def old_opsets():
    yield case("Clip", IMAGE, min=-0.5, opset=7)
    yield case("Pad", IMAGE, pads=[0, 0, 1, -2, 0, 1, 3, 0], value=2.5, opset=7)
    yield case("Slice", IMAGE, starts=[1, -3], ends=[100, -1], axes=[3, 2], opset=9)
    yield case("Split", IMAGE, split=[1, 3], axis=1, outputs=2, opset=11)
    yield case("Squeeze", IMAGE[:1, :1], axes=[1], opset=11)
    yield case("Unsqueeze", IMAGE, axes=[-1, 1], opset=11)
    yield case("TopK", IMAGE, k=3, axis=2, outputs=2, opset=9)
    yield case("Dropout", IMAGE, ratio=0.3, opset=10)
    yield case("BatchNormalization", IMAGE, *[random(4, 7, 6) ** 2] * 4, spatial=0, opset=7)
    yield case("DFT", random(2, 6, 3, 2), opset=17)
    for op in ["Softmax", "LogSoftmax", "Hardmax"]:
        yield case(op, IMAGE, axis=2, opset=11)
    for op in ["ReduceSum", "ReduceMean", "ReduceL2", "ReduceLogSumExp", "ReduceMax"]:
        yield case(op, IMAGE, axes=[-1, 1], keepdims=0, opset=11)


def others():
    yield case("Squeeze", random(2, 1, 1), ints(1, -2))
    whole = random(3, 5, dtype="int32")
    yield case("Div", whole, np.int32([-7, 7, 3, -1, 200]))
    yield case("ReduceMean", whole, ints(1))
    yield case("TopK", whole // 64, ints(3), outputs=2, largest=0)
    yield case("Slice", IMAGE, ints(-100, 100), ints(-(2**63), -100), ints(2, 3), ints(-1, -2))
    yield case("GatherND", IMAGE, ints([[0, -1], [3, 2]], [[1, 1], [-4, 6]]), batch_dims=1, fed=2)
    yield case("GatherElements", IMAGE[0, 0], ints([0, -1], [5, 2]), axis=1, fed=2)
    yield case("Unique", whole.astype(np.int64).T // 128, axis=0, sorted=0, outputs=4)
    yield case("Range", np.int64(10), np.int64(-3), np.int64(-4), fed=3)
    yield case("InstanceNormalization", IMAGE[:, :, 0], random(4), random(4))
    yield case("LRN", IMAGE, size=3, alpha=0.5, beta=0.6, bias=2.0)
    yield case("STFT", random(2, 40, 1), np.int64(5), random(12), opset=17)
    yield case("DFT", random(2, 6, 1), np.int64(9), onesided=1, opset=20)
    for mode in ["reflect", "edge", "wrap"]:
        yield case("Pad", IMAGE, ints(2, 0, 1, 3), None, ints(-1, 2), mode=mode)
    for equation, shapes in {
        "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
        "...ij,...jk": [(2, 1, 3, 4), (1, 5, 4, 2)],
        "ij,jk,kl->li": [(2, 3), (3, 4), (4, 5)],
        "iij,k->kj": [(3, 3, 2), (4,)],
        "ab,ab->": [(2, 3), (2, 3)],
        "ba": [(2, 3)],
    }.items():
        yield case("Einsum", *[random(*shape) for shape in shapes], equation=equation, fed=3)


def fused():
    x, vector = random(2, 5, 16), random(16)
    yield case("BiasGelu", x, vector)
    yield case("FastGelu", x, vector)
    yield case("Gelu", x)
    yield case("QuickGelu", x)
    yield case("SkipLayerNormalization", x, x[::-1], vector, -vector, vector[::-1], epsilon=1e-5)
    yield case("SkipSimplifiedLayerNormalization", x, x[::-1], vector, epsilon=1e-5)
    yield case("FusedMatMul", x, random(3, 2, 16), alpha=0.5, transB=1, transBatchB=1)
    yield case("FusedGemm", x[0], random(3, 16), random(3), transB=1, activation="LeakyRelu", activation_alpha=0.2)
    yield case(
        "FusedConv", IMAGE, random(4, 4, 1, 1), random(4), IMAGE, activation="Clip", activation_params=[0.0, 1.0]
    )
    tokens, mask = np.int32([[1, 5, 2], [0, 6, 6]]), np.int32([[1, 1, 1], [1, 0, 0]])
    tables = random(7, 16), random(4, 16), random(2, 16)
    yield case("EmbedLayerNormalization", tokens, mask, *tables, vector, -vector, mask, outputs=3)

    weights, bias, past = random(16, 48) / 4, random(48), random(2, 2, 2, 3, 8)
    for mask in [None, np.int32([5, 2]), np.int32([5, 4, 1, 0]), np.tri(2, 5, 2, np.int32), np.int32([np.tri(5)] * 2)]:
        yield case("Attention", x, weights, bias, mask, num_heads=2, fed=4)
    yield case("Attention", x, weights, bias, None, past, num_heads=2, unidirectional=1, outputs=2)
    yield case(
        "Attention",
        x,
        weights,
        bias,
        None,
        None,
        random(1, 2, 5, 5),
        num_heads=2,
        qkv_hidden_sizes=[12, 12, 24],
        scale=0.2,
    )
    key, value = random(2, 4, 16), random(2, 4, 16, seed=1)
    for mask in [None, np.int32([4, 2]), np.tri(2, 4, 1, np.int32)]:
        yield case("MultiHeadAttention", x, key, value, bias, mask, num_heads=2, fed=5)
    yield case("MultiHeadAttention", x, -x, x[::-1], bias, None, None, *past, num_heads=2, unidirectional=1, outputs=3)
    yield case("MultiHeadAttention", x, *past, num_heads=2)

    wide, tables = random(1, 5, 64), (np.cos(random(12, 8)), np.sin(random(12, 8)))
    for positions, interleaved in product([ints(3), ints([4, 0, 2, 9, 1])], [0, 1]):
        yield case("RotaryEmbedding", wide, positions, *tables, interleaved=interleaved, fed=2)
    for (new, old), options in product([(5, 0), (1, 4), (3, 4)], [{}, {"local_window_size": 2, "softcap": 2.0}]):
        operands = wide[:, :new], random(1, new, 32), random(1, new, 32, seed=1), *random(2, 1, 2, old, 16)
        lengths = np.int32([old + new - 1]), np.int32(old + new)
        options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3, "fed": 6, **options}
        yield case("GroupQueryAttention", *operands, *lengths, *tables, **options)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        *convolutions(), *long_windows(), *open_slices(), *resizes(), *samplers(), *recurrences(), *old_opsets(),
        *experimental(), *integer_masks(), *others(),
    ],
)  # fmt: skip
def test_an_operator_agrees_with_onnx_runtime(op, inputs, options):
    assert_agrees(*one_node(op, *inputs, **options))


@pytest.mark.parametrize(("op", "inputs", "options"), list(fused()))
def test_a_fused_operator_agrees_with_onnx_runtime(op, inputs, options):
    assert_agrees(*one_node(op, *inputs, domain=MICROSOFT, **options))


@pytest.mark.parametrize(("corners", "edge"), [(0, 0.5), (1, 1.0)])
def test_an_affine_grid_puts_a_lone_pixel_at_the_centre(corners, edge):
    theta = floats([[1, 0, 0], [0, 1, 0]])
    model, _ = one_node("AffineGrid", theta, ints(1, 1, 1, 2), align_corners=corners, opset=20)
    assert compiled(model)(theta).tolist() == [[[[-edge, 0], [edge, 0]]]]


def test_an_affine_grid_needs_a_matrix_for_each_image():
    model, _ = one_node("AffineGrid", random(2, 2, 3), ints(3, 1, 4, 4), opset=20)
    with pytest.raises(rb.ModelError, match=r"matrices of shape \(2, 2, 3\) do not fit"):
        compiled(model)
