"""Float layers between dequantize and quantize become integer ones."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.graph import dtypes
from rabbet.lowering.rewrites import optimize
from tests.support import BACKENDS, need_backend, random
from tests.support.rewriting import graph_of, rewritten

IMAGE = random(1, 4, 8, 8, dtype="int8")
FILTERS = random(2, 2, 8, 3, dtype="int8")
SCALES = np.linspace(0.002, 0.004, 4, dtype="float32")


def real(x, scale=0.0213):
    return nn.dequantize(x, scale, -7)


def stored(x, scale=0.03719):
    return nn.quantize(x, scale, -7)


def conv(x, bias_scale=SCALES * 0.0213):
    """As ONNX has it: channels first, with a scale for each filter."""
    w = xp.permute_dims(nn.dequantize(random(4, 4, 3, 3, dtype="int8"), SCALES, axis=0), (2, 3, 1, 0))
    bias = nn.dequantize(random(4, dtype="int32") * 50, bias_scale)
    return nn.conv2d(real(x), w, bias, padding=1, channels_first=True)


def transposed_conv(x, **options):
    w = nn.dequantize(random(3, 3, 8 // options.get("groups", 1), 4, dtype="int8"), SCALES, np.zeros(4, "int8"), axis=3)
    return nn.conv_transpose(real(x), w, nn.dequantize(random(4, dtype="int32") * 50, SCALES * 0.0213), **options)


def pooled(pool, x, **options):
    return xp.permute_dims(pool(xp.permute_dims(x, (0, 2, 3, 1)), 3, **options), (0, 3, 1, 2))


def residual_network(x):
    x = stored(nn.relu(conv(x)), 0.0213)
    x = stored(pooled(nn.max_pool, real(x), stride=1), 0.0213)
    x = stored(nn.relu(real(stored(conv(x)), 0.03719) + real(x)), 0.0213)
    x = stored(xp.reshape(xp.mean(real(x), axis=(2, 3), keepdims=True), (1, 4)), 0.0213)
    return stored(real(x) @ nn.dequantize(random(5, 4, dtype="int8"), 0.003, 2).T)


PATTERNS = {
    "conv": lambda x: stored(conv(x)),
    "clipped conv": lambda x: stored(xp.clip(conv(x), -1, 2)),
    "conv and relu6": lambda x: stored(nn.relu6(conv(x)), 0.05003),
    "padded conv": lambda x: stored(nn.conv2d(nn.pad(real(x), [(0, 0), (1, 0), (0, 1), (0, 0)]), real(FILTERS))),
    "transposed conv": lambda x: stored(transposed_conv(x, stride=2, padding=1)),
    "transposed conv in groups": lambda x: stored(transposed_conv(x, stride=(3, 2), groups=2)),
    "product of activations": lambda x: stored(real(x) @ real(x, 0.01).mT),
    "add": lambda x: stored(real(x) + real(x[:, :1], 0.05)),
    "subtract a constant": lambda x: stored(real(x) - real(IMAGE[0, 0, 0], 0.05)),
    "add with ties": lambda x: stored(real(x, 0.25) + real(x[:, :1], 0.25), 0.5),
    "multiply": lambda x: stored(real(x) * real(x[:, :1], 0.05)),
    "average pool": lambda x: stored(pooled(nn.avg_pool, real(x), padding="same")),
    "max pool": lambda x: stored(pooled(nn.max_pool, real(x)), 0.0213),
    "concat and slice": lambda x: stored(xp.concat([real(x), real(x)[:, ::2]], axis=1), 0.0213),
    "function": lambda x: stored(real(x) * nn.sigmoid(real(x))),
    "residual network": residual_network,
}  # fmt: skip


@pytest.mark.parametrize("name", PATTERNS)
def test_no_float_tensor_is_left_and_the_integers_stay(name):
    result = rewritten(PATTERNS[name], IMAGE)
    assert not any(dtypes.is_float(node.output.dtype) for node in result.graph.nodes)


def test_a_channels_first_network_ends_channels_last():
    counts = rewritten(residual_network, IMAGE).counts
    assert (counts["integer_conv"], counts["integer_matmul"], counts["transpose"]) == (2, 1, 1)


def test_a_product_is_in_integers_even_if_its_result_is_not():
    assert rewritten(conv, IMAGE).counts["integer_conv"] == 1


def test_a_bias_with_a_scale_of_its_own_stays_a_float():
    result = rewritten(lambda x: conv(x, bias_scale=0.001), IMAGE)
    assert result.node("add").output.dtype == np.float32


@pytest.mark.parametrize(
    "function",
    [
        lambda x: real(x) @ nn.dequantize(random(8, 8, dtype="int8"), np.arange(1, 9, dtype="float32"), axis=0),
        lambda x: nn.dequantize(x, np.arange(1, 9, dtype="float32")) @ real(random(8, 8, dtype="int8")),
        lambda x: real(xp.astype(x, "int16") * 200) @ real(random(8, 8, dtype="int8")),
    ],
    ids=["weights scaled by row", "input scaled by column", "16 bits"],
)
def test_a_product_that_int32_sums_cannot_give_stays_a_float(function):
    assert "matmul" in rewritten(function, IMAGE).ops


def test_a_negative_scale_is_not_taken_through_a_maximum():
    assert "hoist_quantize" not in rewritten(lambda x: nn.quantize(nn.relu(real(x)), -0.1), IMAGE).rules


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_gives_the_same_bits(backend):
    need_backend(backend)

    def everything(x):
        return tuple(PATTERNS[name](x) for name in ("residual network", "multiply", "average pool", "function"))

    got = rb.compile(rb.trace(everything), backends=[backend, "reference"])(IMAGE)
    for pair in zip(got, optimize(graph_of(everything, IMAGE)).interpret([IMAGE]), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


ONES = np.ones((1, 4), "int8")
INT32 = np.iinfo(np.int32)


def sums(x):
    return nn.dequantize(x, 0.5) @ nn.dequantize(np.full((4, 2), 100, "int8"), 0.25)


def bias(*steps, zero_point=0):
    return nn.dequantize(np.int32(steps), 0.125, zero_point)


OVERFLOWS = {
    "a bias at the upper limit": lambda x: sums(x) + bias(INT32.max, 5),
    "a bias at the lower limit": lambda x: sums(-x) + bias(INT32.min, 5),
    "a quantised result": lambda x: nn.quantize(sums(x) + bias(INT32.max, 5), 3e6),
    "two biases": lambda x: sums(x) + bias(2**30, 5) + bias(2**30 + 9, 5),
    "a bias after a mean": lambda x: xp.mean(nn.dequantize(x, 0.5), axis=1, keepdims=True) + bias(INT32.max, 5),
    "a bias after a multiply": lambda x: nn.dequantize(x, 0.5) * nn.dequantize(x, 0.25) + bias(INT32.max, 5, 5, 5),
    "sums of unknown size": lambda x: nn.dequantize(xp.astype(x, "int32") << 30, 0.125) + bias(2**30, 5, 5, 5),
    "a zero point beyond a byte": lambda x: nn.dequantize(x, 0.5, 10**6) @ nn.dequantize(ONES.T, 0.5, 10**6),
    "a padded zero point beyond a byte": lambda x: xp.sum(nn.pad(nn.dequantize(x, 0.5, 300), [(0, 0), (1, 1)])),
    "scales whose product overflows": lambda x: nn.dequantize(x - 1, 1e30) @ nn.dequantize(ONES.T, 1e30),
    "scales whose product underflows": lambda x: nn.dequantize(x * 100, 1e-24) @ nn.dequantize(ONES.T * 100, 1e-22),
    "a factor that overflows": lambda x: nn.quantize(sums(x - 1), 1e-42, 7),
    "a multiplier that overflows": lambda x: nn.dequantize(x - 1, 1e20) * nn.dequantize(x, 1e10) * 1e20,
    "a round trip that overflows": lambda x: nn.quantize(nn.dequantize(x * 100, 1e37), 1e37),
    "a scale that is no number": lambda x: nn.quantize(real(x) + nn.dequantize(-x, np.nan), 0.1),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_the_float_meaning_holds_where_the_integer_form_would_overflow(name):
    rewritten(OVERFLOWS[name], ONES)


def test_a_large_bias_that_fits_is_added_in_integers():
    assert rewritten(lambda x: sums(x) + bias(INT32.max - 10**6, 5), ONES).node("add").output.dtype == np.int32


FACTORS = np.linspace(20, 40, 3, dtype="float32")


def by_channel(x, zero_point=0, factors=FACTORS):
    """As `rb.quantize` stores a tensor."""
    return nn.quantize(x * factors, 1, zero_point, "uint8")


def filtered(x):
    return nn.conv2d(real(x), real(FILTERS))


@pytest.mark.parametrize("between", [nn.relu, lambda x: nn.max_pool(nn.relu(x), 2, padding="same")])
def test_factors_by_channel_rise_into_the_scale_of_the_sums(between):
    result = rewritten(lambda x: by_channel(between(filtered(x))), IMAGE)
    assert not any(dtypes.is_float(node.output.dtype) for node in result.graph.nodes)


def test_factors_rise_into_both_scales_of_a_residual_sum():
    result = rewritten(lambda x: by_channel(nn.relu(filtered(x) + real(x[:, 1:, 1:, :3]))), IMAGE)
    assert "multiply" not in result.ops


def test_factors_rise_through_a_relu6():
    assert "relu6" not in rewritten(lambda x: by_channel(nn.relu6(filtered(x))), IMAGE).ops


@pytest.mark.parametrize("options", [{"zero_point": 9}, {"factors": -FACTORS}])
def test_a_relu_stays_where_bytes_would_not_end_at_its_floor(options):
    assert "relu" in rewritten(lambda x: by_channel(nn.relu(filtered(x)), **options), IMAGE).ops


@pytest.mark.parametrize(("scale", "padding", "fires"), [(0.5, 0, True), (-0.5, 0, False), (0.5, 1, False)])
def test_maxima_are_pooled_as_bytes(scale, padding, fires):
    scales = np.arange(1, 9, dtype="float32") * scale
    result = rewritten(lambda x: nn.max_pool(nn.dequantize(x, scales, 3), 2, padding=padding), IMAGE)
    assert ("pool_bytes" in result.rules) == fires


@pytest.mark.parametrize(("scales", "can_tie"), [((0.5, 0.25, 1), True), ((0.0213, 0.0377, 0.0401), False)])
def test_a_sum_looks_for_halves_only_where_there_can_be_any(scales, can_tie):
    x, y = np.mgrid[:256, :256].astype("int8")
    graph = optimize(graph_of(lambda x, y: stored(real(x, scales[0]) + real(y, scales[1]), scales[2]), x, y))
    assert any(node.op.name == "bitwise_and" for node in graph.nodes) == can_tie
    steps = ((x + 7.0) * scales[0] + (y + 7.0) * scales[1]) / scales[2]
    is_clear = can_tie | (abs(steps % 1 - 0.5) > 2e-4)
    np.testing.assert_array_equal(graph.interpret([x, y])[0][is_clear], (steps.round() - 7).clip(-128, 127)[is_clear])
