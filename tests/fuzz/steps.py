"""The steps that random graphs are made of. Each draws its operands, and gives one tensor or several."""

import math

import numpy as np

from rabbet import nn, xp
from rabbet.frontend.nn.quantized.affine import requantize
from rabbet.frontend.nn.quantized.encoding import Encoding, Quantized
from rabbet.graph import dims
from tests.fuzz.drawing import ANY, FLOATS, INTEGERS, NUMBERS, Draw

STEPS = {}


def _closed(shape):
    """The shape of a constant that broadcasts to this one."""
    return tuple(1 if dims.is_open(n) else n for n in shape)


def step(weight):
    return lambda function: STEPS.setdefault(function, weight)


def generate(seed):
    """The random graph of this seed, with its inputs."""
    draw = Draw(seed)
    length = draw.randint(2, 12)
    while len(draw.tensors) < length:
        (chosen,) = draw.choices(list(STEPS), list(STEPS.values()))
        results = chosen(draw)
        for result in results if isinstance(results, tuple) else [results]:
            draw.keep(result)
    return draw.case()


ACTIVATIONS = [nn.relu, nn.relu, nn.relu6, nn.sigmoid, nn.silu, nn.gelu, nn.hard_swish, nn.leaky_relu, xp.tanh]
_SMOOTH = [
    *ACTIVATIONS, nn.elu, nn.erf, nn.softplus, xp.abs, xp.negative, xp.sin, xp.cos, xp.sqrt, xp.log, xp.log1p, xp.atan,
    lambda x: xp.exp(xp.minimum(x, 4)),
    lambda x: 1 / (1 + x * x),
    lambda x: 0.5 * x * (1 + nn.erf(x / math.sqrt(2))),
    lambda x: nn.gelu(x, approximate=True),
    lambda x: x * nn.sigmoid(x),
]  # fmt: skip


@step(4)
def smooth(draw):
    x = draw.tensor(FLOATS, range(5))
    return x ** draw.choice([2, 3, 0.5, -0.5, -1, 1.5]) if draw.chance(0.1) else draw.choice(_SMOOTH)(x)


@step(1)
def jump(draw):
    return draw.choice([xp.floor, xp.ceil, xp.round, xp.trunc, xp.sign, xp.isnan, xp.isinf])(
        draw.tensor(FLOATS, exact=True)
    )


@step(6)
def arithmetic(draw):
    x = draw.tensor(NUMBERS, range(5))
    functions = [xp.add, xp.add, xp.subtract, xp.multiply, xp.multiply, xp.maximum, xp.minimum]
    functions += [xp.divide] if x.dtype.kind == "f" else [xp.floor_divide, xp.remainder, xp.bitwise_and, xp.bitwise_xor]
    return draw.choice(functions)(*draw.sample([x, draw.partner(x)], 2))


@step(1)
def shift(draw):
    x = draw.tensor(INTEGERS)
    amounts = draw.numpy.integers(0, 8 * x.dtype.itemsize, _closed(x.shape[-1:])).astype(x.dtype)
    return draw.choice([xp.bitwise_left_shift, xp.bitwise_right_shift])(x, amounts)


@step(2)
def select(draw):
    x = draw.tensor(NUMBERS, exact=True)
    condition = draw.choice([xp.less, xp.greater_equal, xp.equal, xp.not_equal])(x, draw.partner(x, exact=True))
    return condition if draw.chance(0.2) else xp.where(condition, draw.partner(x), draw.partner(x))


@step(2)
def cast(draw):
    dtype = np.dtype(draw.choice(ANY + INTEGERS))
    return xp.astype(draw.tensor(exact=dtype.kind != "f"), dtype)


@step(2)
def reshape(draw):
    x = draw.tensor()
    return xp.reshape(x, draw.factors(x.size, draw.randint(1, 5)))


@step(3)
def transpose(draw):
    x = draw.tensor(ranks=range(2, 6))
    return xp.permute_dims(x, tuple(draw.sample(range(x.ndim), x.ndim)))


@step(1)
def broadcast(draw):
    x = draw.tensor()
    x = xp.expand_dims(x, axis=draw.axis(x)) if 1 not in x.shape else x
    return xp.broadcast_to(x, tuple(draw.extent() % 6 if n == 1 else n for n in x.shape))


@step(2)
def cut(draw):
    def part(n):
        start = draw.randrange(max(draw.now(n), 1))
        return draw.choice(
            [slice(None), slice(None), slice(start, start + 1), slice(start, None, draw.choice([1, 2, -1]))]
        )

    x = draw.tensor()
    return x[tuple(map(part, x.shape))]


@step(1)
def pad(draw):
    x = draw.tensor(filled=True)
    amounts = [(draw.randrange(3), draw.randrange(3)) if draw.chance() else (0, 0) for _ in x.shape]
    return nn.pad(x, amounts, draw.choice(["constant", "constant", "edge", "reflect"]), draw.randrange(2))


@step(2)
def concat(draw):
    x = draw.tensor()
    axis, twin = draw.axis(x), xp.broadcast_to(draw.partner(x), x.shape)
    other = draw.fresh((*x.shape[:axis], draw.extent(), *x.shape[axis + 1 :]), x.dtype)
    return xp.concat(draw.sample([x, twin, other], draw.randint(2, 3)), axis=axis)


@step(2)
def gather(draw):
    x = draw.tensor(filled=True)
    axis = draw.axis(x)
    shape = draw.shape(draw.randint(1, 2))
    if dims.is_open(x.shape[axis], *shape):
        return xp.take(x, draw.fresh(shape, "int64") % x.shape[axis], axis=axis)
    indices = draw.numpy.integers(-x.shape[axis], x.shape[axis], shape)
    return x[*[slice(None)] * axis, draw.choice([draw.input, draw.constant])(indices)]


@step(0.5)
def scatter(draw):
    x = draw.tensor(NUMBERS, filled=True)
    indices = draw.numpy.integers(-draw.now(x.shape[0]), draw.now(x.shape[0]), (draw.extent(), 1))
    updates = draw.fresh((len(indices), *x.shape[1:]), x.dtype)
    return nn.scatter_nd(x, draw.input(indices), updates, draw.choice(["update", "max"]))


@step(3)
def reduce(draw):
    x = draw.tensor(NUMBERS)
    functions = [xp.sum, *[xp.mean] * (x.dtype.kind == "f"), *[xp.max, xp.min] * bool(x.size)]
    return draw.choice(functions)(x, axis=draw.axes(x), keepdims=draw.chance())


@step(1)
def along_an_axis(draw):
    def top(x, axis):
        return nn.top_k(
            x, dims.minimum(draw.randint(1, draw.now(x.shape[axis])), x.shape[axis]), axis=axis, largest=draw.chance()
        )

    x = draw.tensor(NUMBERS, exact=True, filled=True)
    functions = [xp.argmax, xp.argmin, xp.sort, xp.argsort, xp.cumulative_sum, top]
    return draw.choice(functions)(x, axis=draw.axis(x))


@step(2)
def normalize(draw):
    def spelt_out(x):
        centred = x - xp.mean(x, axis=axis, keepdims=True)
        return centred / xp.sqrt(xp.mean(centred**2, axis=axis, keepdims=True) + 1e-2)

    x = draw.tensor(FLOATS, filled=True)
    axis = draw.choice([-1, draw.axis(x)])
    layers = [lambda x: nn.softmax(x, axis), lambda x: nn.log_softmax(x, axis), spelt_out]
    return draw.choice([*layers, lambda x: nn.layer_norm(x, epsilon=1e-2, axis=axis)])(x)


def _epilogue(draw, y):
    """Some of a bias, a scale, a residual and an activation."""
    for function in (xp.add, xp.multiply):
        y = function(y, draw.constant(draw.elements(_closed(y.shape[-1:]), y.dtype))) if draw.chance() else y
    y = y + draw.partner(y) if draw.chance(0.3) else y
    return draw.choice(ACTIVATIONS)(y) if y.dtype.kind == "f" and draw.chance() else y


@step(4)
def linear(draw):
    x = draw.tensor((*FLOATS, "int32"))
    weights = [draw.weights((x.shape[-1], draw.extent()), x.dtype) for _ in range(draw.choice([1, 1, 1, 3]))]
    return tuple(_epilogue(draw, x @ w) for w in weights)


@step(1)
def flatten(draw):
    x = draw.tensor(FLOATS, (3, 4))
    x = xp.permute_dims(x, tuple(draw.sample(range(x.ndim), x.ndim)))
    features = math.prod(x.shape[(axis := draw.axis(x)) :])
    return xp.reshape(x, (*x.shape[:axis], features)) @ draw.weights((features, 3), x.dtype)


@step(1)
def batched_matmul(draw):
    x = draw.tensor(FLOATS, (2, 3, 4))
    batch = tuple(n if draw.chance(0.7) else 1 for n in x.shape[:-2])
    return x @ (x.mT if draw.chance(0.3) else draw.fresh((*batch, x.shape[-1], draw.extent()), x.dtype))


def _windows(draw, x):
    """A window that fits `[N, *spatial, C]`, and the options that place it."""
    padding = [(draw.randrange(3), draw.randrange(3)) if draw.chance() else (1, 1) for _ in x.shape[1:-1]]
    dilation, size = [draw.choice([1, 1, 1, 2]) for _ in padding], draw.choice([1, 2, 3, 3, 3, 5])
    room = [
        (draw.now(n) + sum(pair) - 1) // gap + 1 for n, pair, gap in zip(x.shape[1:-1], padding, dilation, strict=True)
    ]
    window = [max(1, min(n, size if draw.chance(0.8) else 1)) for n in room]
    return window, {"stride": [draw.choice([1, 1, 1, 2, 3]) for _ in padding], "padding": padding, "dilation": dilation}


def _filters(draw, x, window, dtype):
    """Weights for a dense, a depthwise or a grouped convolution, and its groups."""
    channels = x.shape[-1]
    groups = draw.choice([1, 1, max(channels, 1), 2 if channels % 2 == 0 else 1])
    outputs = groups * (draw.extent() if groups < 3 else draw.choice([1, 1, 2]))
    return draw.weights((*window, channels // groups, outputs), dtype), groups


def _channels_last(draw, x, function):
    """Half of the time, the tensor is taken to be channels-first."""
    return xp.moveaxis(function(xp.moveaxis(x, 1, -1)), -1, 1) if draw.chance() else function(x)


def _perhaps_padded(draw, x):
    amounts = [(0, 0), *[(1, draw.randrange(2))] * (x.ndim - 2), (0, 0)]
    return nn.pad(x, amounts, value=draw.choice([0, 0, 1])) if draw.chance(0.2) else x


@step(6)
def conv(draw):
    def layer(x):
        x = _perhaps_padded(draw, x)
        window, options = _windows(draw, x)
        weights, groups = _filters(draw, x, window, x.dtype)
        y = _epilogue(draw, nn.conv(x, weights, groups=groups, **options))
        return y[:, 1:] if draw.chance(0.1) else y

    return _channels_last(draw, draw.tensor(FLOATS, (3, 4, 4, 4, 4, 5)), layer)


@step(0.5)
def dilate_by_batches(draw):
    x = draw.tensor(FLOATS, (3, 4), filled=True)
    block = [draw.randint(1, 3) for _ in x.shape[1:-1]]
    x = nn.space_to_batch(x, block, [(size, -n % size) for n, size in zip(x.shape[1:-1], block, strict=True)])
    weights, groups = _filters(draw, x, [2] * len(block), x.dtype)
    return nn.batch_to_space(_epilogue(draw, nn.conv(x, weights, groups=groups, padding=draw.randrange(2))), block)


@step(0.5)
def embed(draw):
    codes, rows = draw.tensor(("int32", "int64"), (1, 2)), draw.randint(1, 9)
    one_hot = xp.astype(codes[..., None] == np.arange(rows, dtype=codes.dtype), xp.float32)
    return _epilogue(draw, one_hot @ draw.weights((rows, draw.extent()), "float32"))


@step(2)
def pool(draw):
    def layer(x):
        x = _perhaps_padded(draw, nn.relu(x) if draw.chance(0.3) else x)
        window, options = _windows(draw, x)
        options["padding"] = [
            [min(n, size - 1) for n in pair] for pair, size in zip(options["padding"], window, strict=True)
        ]
        return (nn.avg_pool if x.dtype.kind == "f" and draw.chance() else nn.max_pool)(x, window, **options)

    return _channels_last(draw, draw.tensor((*FLOATS, "int8", "uint8"), (3, 4, 4), filled=True), layer)


@step(1.5)
def rescale_image(draw):
    def layer(x):
        size, channels = (draw.randint(1, 9), draw.randint(1, 9)), x.shape[-1]
        size = (size[0], x.shape[2] * 2) if dims.is_open(x.shape[2]) else size
        choices = [
            lambda: nn.resize_image(x, size, draw.choice(["nearest", "linear"]), align_corners=draw.chance()),
            lambda: nn.conv_transpose(x, draw.weights((3, 2, channels, draw.randint(1, 5)), x.dtype), stride=2),
            lambda: nn.depth_to_space(x, 2 if channels % 4 == 0 else 1),
            lambda: nn.channel_shuffle(x, draw.factors(channels, 2)[0]),
        ]
        return draw.choice(choices)()

    return _channels_last(draw, draw.tensor(FLOATS, (4,), filled=True), layer)


@step(1.5)
def attention(draw):
    query = draw.tensor(FLOATS, (4,), filled=True)
    batch, queries, heads, depth = query.shape
    keys = max(draw.extent(), 1) if not dims.is_open(queries) else draw.choice([queries, 3])
    key, value = (draw.fresh((batch, keys, heads, depth), query.dtype) for _ in range(2))
    seen = draw.fresh((batch, 1, draw.choice([1, queries]), keys), "bool")
    if draw.chance():
        return nn.attention(query, key, value, seen if draw.chance() else None, nan_to_zero=draw.chance())
    query, key, value = (xp.permute_dims(x, (0, 2, 1, 3)) for x in (query, key, value))
    scores = query @ key.mT / math.sqrt(depth)
    masked = draw.choice([scores, xp.where(seen, scores, -math.inf), scores + xp.astype(seen, scores.dtype) * 9])
    return xp.permute_dims(nn.softmax(masked) @ value, (0, 2, 1, 3))


def _encoding(draw, dtype=None):
    dtype = np.dtype(dtype or draw.choice(["int8", "uint8"]))
    scale = draw.choice([0.25, 0.1, draw.uniform(0.01, 0.1)])
    return Encoding.of(dtype, scale, draw.randint(-20, 20) + 128 * (dtype.kind == "u"))


@step(4)
def quantized_chain(draw):
    """Floats are quantised, go through integer layers, and may come back."""
    if draw.chance():
        x = draw.tensor(("float32",), (4,), exact=True)
        encoding = _encoding(draw)
        as_in_onnx = nn.quantize(x, encoding.scale, encoding.zero_point.astype(encoding.dtype))
        x = Quantized(draw.choice([as_in_onnx, encoding.quantize(x)]), encoding)
    else:
        x = Quantized(stored := draw.tensor(("int8", "uint8"), (4,)), _encoding(draw, stored.dtype))
    for _ in range(draw.randint(1, 2)):
        x_zero, w_zero = x.zero_point.astype(x.dtype), np.int8(draw.choice([0, 0, 3]))
        if draw.chance(0.7):
            window, options = _windows(draw, x)
            weights, groups = _filters(draw, x, window, "int8")
            attrs = {"strides" if name == "stride" else name: tuple(option) for name, option in options.items()}
            sums = nn.integer_conv(x.stored, weights, x_zero, w_zero, groups=groups, **attrs)
        else:
            sums = nn.integer_matmul(x.stored, draw.weights((1, 1, x.shape[-1], draw.extent()), "int8"), x_zero, w_zero)
        bias = draw.numpy.integers(-999, 999, sums.shape[-1], np.int32)
        factors = draw.numpy.uniform(1e-3, 3e-2, sums.shape[-1] if draw.chance() else ())
        encoding = _encoding(draw, x.dtype)
        as_in_onnx = requantize(sums + bias, np.float32(factors), encoding.zero_point, dtype=x.dtype)
        x = Quantized(draw.choice([as_in_onnx, encoding.rescale(sums + bias, factors)]), encoding)
    return x.real() if draw.chance(0.3) else x.stored


@step(0.7)
def control_flow(draw):
    x = draw.tensor(FLOATS)
    other, activation = draw.partner(x), draw.choice(ACTIVATIONS)
    if draw.chance():
        return nn.cond(draw.fresh((), "bool"), lambda: activation(x.T).T, lambda: x + other)
    trips = draw.input(np.asarray(draw.randrange(3)))
    return nn.while_loop(lambda i, x: i < trips, lambda i, x: (i + 1, activation(x) + other), (xp.asarray(0), x))[1]
