"""Small models of one recurrent operator each."""

from itertools import product

import numpy as np

from tests.support.tflite import Layer, Tensor, fed, stored, variable

BATCH, STEPS, FEATURES, CELLS = 2, 5, 6, 8
TANH = {"fusedActivationFunction": 4}
# What a second input is for, whether outputs merge, and time_major: LiteRT misreads a batch-major second input.
SECOND_INPUTS = [("none", False, False), ("weighed", True, True), ("backward", False, True)]


def lstm_weights(draw, stores, *, cifg=False, peephole=False, width=CELLS, features=FEATURES):
    """A float or hybrid LSTM's operands 1 to 17. It has a projection if its output is narrower than its cell."""

    def each(make, count=4):
        return [None if cifg else make(), *(make() for _ in range(count - 1))]

    return [
        *each(lambda: draw.weights(stores, CELLS, features)),
        *each(lambda: draw.weights(stores, CELLS, width)),
        *(each(lambda: draw.weights(stores, CELLS), 3) if peephole else [None] * 3),
        *each(lambda: draw.weights("float32", CELLS)),
        *([draw.weights(stores, width, CELLS), draw.weights("float32", width)] if width < CELLS else [None] * 2),
    ]


def sequence(draw, dtype, time_major, features=FEATURES):
    return draw.input(dtype, *((STEPS, BATCH) if time_major else (BATCH, STEPS)), features)


def float_lstms(draw):
    for stores, (cifg, peephole, projects, normalises) in product(("float32", "int8"), [*np.eye(4), [0] * 4, [1] * 4]):
        width, time_major = 4 if projects else CELLS, draw.pick(False, True)
        operands = lstm_weights(draw, stores, cifg=cifg, peephole=peephole, width=width)
        operands += [variable(BATCH, width), variable(BATCH, CELLS)]
        if normalises:
            operands += [None if cifg and not gate else draw.weights("float32", CELLS) for gate in range(4)]
        options = TANH | {
            "cellClip": draw.pick(0, 0.8),
            "projClip": draw.pick(0, 0.5),
            "asymmetricQuantizeInputs": cifg,
        }
        yield Layer("LSTM", [draw.input("float32", BATCH, FEATURES), *operands], [Tensor()], ("LSTM", options))
        options = ("UnidirectionalSequenceLSTM", options | {"timeMajor": time_major})
        yield Layer(
            "UNIDIRECTIONAL_SEQUENCE_LSTM", [sequence(draw, "float32", time_major), *operands], [Tensor()], options
        )
    for second, merges, time_major in SECOND_INPUTS:
        operands = [
            *lstm_weights(draw, "float32", peephole=True),
            *lstm_weights(draw, "float32", cifg=second == "none"),
        ]
        operands += [variable(BATCH, CELLS) for _ in range(4)]
        operands += [None if second == "none" else sequence(draw, "float32", time_major)]
        operands += [draw.weights("float32", CELLS, FEATURES) if second == "weighed" else None for _ in range(8)]
        options = ("BidirectionalSequenceLSTM", TANH | {"mergeOutputs": merges, "timeMajor": time_major})
        results = [Tensor() for _ in range(2 - merges)]
        yield Layer("BIDIRECTIONAL_SEQUENCE_LSTM", [sequence(draw, "float32", time_major), *operands], results, options)


def integer_lstms(draw):
    # With both a peephole and a projection, LiteRT looks at too few cells.
    for cifg, peephole, projects, normalises in [*np.eye(4), [0] * 4, [1, 1, 0, 1], [1, 0, 1, 1]]:
        width, time_major = 4 if projects else CELLS, draw.pick(False, True)

        def each(dtype, scale, count=4, cifg=cifg):
            made = [stored(draw.data("int16", CELLS).astype(dtype), scale=scale) for _ in range(count)]
            return [None, *made[1:]] if cifg else made

        output = draw.encoding("int8", 3)
        operands = lstm_weights(draw, "int8", cifg=cifg, width=width)
        operands[8:15] = [*(each("int16", 2e-5, 3) if peephole else [None] * 3), *each("int32", 1e-4)]
        operands[11:15] = [x and stored(x.data // 16, scale=x.scale) for x in operands[11:15]]
        operands[16] = stored(draw.data("int32", width) * 99, scale=1e-4) if projects else None
        cell = variable(BATCH, CELLS, dtype="int16", scale=2.0 ** draw.pick(-11, -12, -15))
        operands += [
            variable(BATCH, width, dtype="int8", **output),
            cell,
            *(each("int16", 4e-5) if normalises else [None] * 4),
        ]
        hidden = draw.encoding("int8", 0.5) if projects else output
        inner = [*(Tensor("int16", scale=draw.rng.uniform(5e-4, 1e-3)) for _ in range(4)), Tensor("int8", **hidden)]
        options = TANH | {"cellClip": draw.pick(0, 0.8), "projClip": draw.pick(0, 0.5)}
        result = [Tensor("int8", **output)]
        yield Layer("LSTM", [draw.input("int8", BATCH, FEATURES), *operands], result, ("LSTM", options), inner)
        options = ("UnidirectionalSequenceLSTM", options | {"timeMajor": time_major})
        yield Layer(
            "UNIDIRECTIONAL_SEQUENCE_LSTM", [sequence(draw, "int8", time_major), *operands], result, options, inner
        )


def basic_lstms(draw):
    options, shape = ("LSTM", TANH | {"kernelType": 1}), (4 * CELLS, FEATURES + CELLS)
    x, output, cell = (draw.input("float32", BATCH, n) for n in (FEATURES, CELLS, CELLS))
    inputs = [x, output, draw.weights("float32", *shape), draw.weights("float32", 4 * CELLS), cell]
    yield Layer("LSTM", inputs, [Tensor() for _ in range(4)], options)
    narrow, wide = {"scale": 2**-7, "zero_point": 128}, {"scale": 2**-11}
    x, output = (fed(draw.data("uint8", BATCH, n), **narrow) for n in (FEATURES, CELLS))
    # LiteRT has no reference kernel for these sums. Its library rounds as one would if the scale is above 2 ** -6.
    w = stored(draw.data("uint8", *shape) // 4 + 96, scale=0.02, zero_point=125)
    cell = fed(draw.data("int16", BATCH, CELLS) // 4, **wide)
    results = [
        Tensor("uint8", **narrow),
        Tensor("int16", **wide),
        Tensor("uint8", **narrow),
        Tensor("int16", scale=2**-12),
    ]
    yield Layer("LSTM", [x, output, w, draw.bias(x, w, 4 * CELLS), cell], results, options)


def rnns(draw):
    def weights(stores):
        matrices = draw.weights(stores, CELLS, FEATURES), draw.weights(stores, CELLS, CELLS)
        return [*matrices, draw.weights("float32", CELLS), variable(BATCH, CELLS)]

    for stores, flag in product(("float32", "int8"), (False, True)):
        options = {"fusedActivationFunction": draw.pick(1, 3, 4), "asymmetricQuantizeInputs": flag}
        yield Layer("RNN", [draw.input("float32", BATCH, FEATURES), *weights(stores)], [Tensor()], ("RNN", options))
        inputs, options = [sequence(draw, "float32", flag), *weights(stores)], options | {"timeMajor": flag}
        yield Layer("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, [Tensor()], ("SequenceRNN", options))
    for second, merges, time_major in SECOND_INPUTS:
        operands = [
            *weights("float32"),
            *weights("float32"),
            None if second == "none" else sequence(draw, "float32", time_major),
        ]
        operands += [draw.weights("float32", CELLS, FEATURES) if second == "weighed" else None for _ in range(2)]
        options = ("BidirectionalSequenceRNN", TANH | {"mergeOutputs": merges, "timeMajor": time_major})
        results = [Tensor() for _ in range(2 - merges)]
        yield Layer("BIDIRECTIONAL_SEQUENCE_RNN", [sequence(draw, "float32", time_major), *operands], results, options)


def svdfs(draw):
    for stores, rank in product(("float32", "int8"), (1, 2)):
        weights = draw.weights(stores, CELLS, FEATURES), draw.weights(stores, CELLS, 3)
        bias = draw.pick(None, draw.weights("float32", CELLS // rank))
        inputs = [draw.input("float32", BATCH, FEATURES), *weights, bias, variable(BATCH, 3 * CELLS)]
        options = {"rank": rank, "fusedActivationFunction": rank - 1, "asymmetricQuantizeInputs": rank - 1}
        yield Layer("SVDF", inputs, [Tensor()], ("SVDF", options))
    times, state = (
        stored(draw.data("int16", CELLS, 3) // 8, scale=2e-4),
        variable(BATCH, 3 * CELLS, dtype="int16", scale=1e-3),
    )
    inputs = [draw.input("int8", BATCH, FEATURES), draw.weights("int8", CELLS, FEATURES), times]
    inputs += [stored(draw.data("int32", CELLS // 2) * 9999, scale=2e-7), state]
    yield Layer("SVDF", inputs, [draw.result("int8", 30)], ("SVDF", {"rank": 2, "fusedActivationFunction": 1}))


FAMILIES = [float_lstms, integer_lstms, basic_lstms, rnns, svdfs]
