"""Convolutions that go band by band, alone or as a pointwise and a depthwise one in one kernel."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.testing.case import Case, sample
from rabbet.backends.tvm.cpu.codegen.writer import Writer
from rabbet.backends.tvm.cpu.schedules import bands
from tests.support import relative_error

PLAIN = {"strides": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1), "groups": 1}


@pytest.fixture
def height(request, monkeypatch):
    """Bands of this many rows, whatever the sizes. Gives a list that gets an entry for each banded kernel."""
    knob, written = Writer.knob, []

    def choose(writer, name, settings):
        if name == "band" and (writer.sketch.inlined or writer.anchor.inputs[0].shape[-1] > 4):
            written.append(writer.sketch.name)
            settings = [request.param]
        return knob(writer, name, {"winograd": [1], "amx": [False]}.get(name, settings))

    monkeypatch.setattr(Writer, "knob", choose)
    monkeypatch.setattr(bands, "_LEAST_JOINED_BYTES", 0)
    monkeypatch.setattr(bands, "tile_dot", lambda *_: None)
    return written


def block(channels, window, **geometry):
    wide, deep = sample(1, 1, 6, channels), sample(window, window, 1, channels)
    return lambda x: nn.silu(nn.conv(nn.relu6(nn.conv(x, wide, sample(channels))), deep, groups=channels, **geometry))


def kernel_names(function, x, **options):
    report = rb.compile(rb.trace(lambda x: function(x)), ["tvm-cpu"], **options).explain({"x": x})
    return [kernel["name"] for kernel in report.to_dict()["kernels"]]


@pytest.mark.parametrize(
    ("height", "channels", "window", "geometry"),
    [
        (4, 48, 3, {"padding": 1}),
        (2, 37, 5, {"padding": "same", "stride": 2}),
        (11, 16, 3, {"padding": ((0, 7), (3, 0)), "dilation": 2}),
        (1, 100, 3, {"stride": (3, 1)}),
    ],
    indirect=["height"],
)
def test_an_expansion_is_computed_where_the_depthwise_convolution_reads_it(height, channels, window, geometry):
    assert Case("block", block(channels, window, **geometry), [sample(2, 11, 13, 6)]).check("tvm-cpu", threads=2)
    assert height[0].startswith("conv+conv")


@pytest.mark.parametrize("height", [3], indirect=True)
@pytest.mark.parametrize(("dtype", "w_zero"), [("int8", 0), ("uint8", 121)])
def test_an_integer_block_gives_the_same_bits(height, dtype, w_zero):
    def function(x):
        zeros = np.array(5, dtype), np.array(w_zero, dtype)
        y = xp.astype(nn.integer_conv(x, sample(1, 1, 10, 40, dtype=dtype), *zeros, **PLAIN) >> 3, dtype)
        geometry = PLAIN | {"groups": 40, "padding": ((2, 2), (2, 2))}
        return nn.integer_conv(y, sample(5, 5, 1, 40, dtype=dtype), *zeros, **geometry)

    assert Case("block", function, [sample(1, 10, 12, 10, dtype=dtype)]).check("tvm-cpu")
    assert height[0].startswith("integer_conv+integer_conv")


def test_a_block_serves_an_open_batch():
    network, function = rb.Network(), block(48, 3, padding=1)
    network.output("y", function(network.input("x", ("batch", 30, 30, 6), "float32")))
    model = rb.compile(network, ["tvm-cpu"], threads=2)
    for batch in (1, 3):
        x = sample(batch, 30, 30, 6)
        assert relative_error(model(x), np.asarray(function(xp.asarray(x)))) < 1e-6
    assert len(model.explain({"x": x}).to_dict()["kernels"]) == 1


def test_an_expansion_stays_apart_if_it_is_small_or_read_elsewhere_or_fusion_is_off():
    def read_twice(x):
        y = nn.conv(x, sample(1, 1, 6, 48))
        return nn.conv(y, sample(3, 3, 1, 48), groups=48, padding=1) + y

    large, function = sample(1, 30, 30, 6), block(48, 3, padding=1)
    for names in (
        kernel_names(function, large[:, :8, :8].copy()),
        kernel_names(read_twice, large),
        kernel_names(function, large, fusion=False),
    ):
        assert sum(name.startswith("conv") for name in names) == 2


@pytest.mark.parametrize("height", [4], indirect=True)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.conv(x, sample(3, 3, 10, 24), groups=2, stride=(2, 1), padding=((2, 1), (0, 3))),
        lambda x: nn.conv(nn.relu(xp.concat([x, x[..., :3] * 2], axis=-1)), sample(1, 1, 23, 40)),
        lambda x: nn.conv(xp.reshape(x, (2, 99, 20)), sample(5, 20, 7), padding="same", dilation=3),
        lambda x: nn.conv(xp.reshape(x, (2, 11, 3, 3, 20)), sample(3, 1, 2, 20, 17), padding=1),
        lambda x: nn.integer_conv(
            xp.astype(x * 9, "int8"), sample(3, 3, 20, 9, dtype="int8"), np.int8(3), np.int8(0),
            **PLAIN | {"padding": ((1, 1), (1, 1))},
        ),
    ],
    ids=["groups", "joined channels", "audio", "video", "integers"],
)  # fmt: skip
def test_an_input_is_staged_band_by_band(function, height):
    assert Case("staged", function, [sample(2, 11, 9, 20)]).check("tvm-cpu", threads=2)
    assert height


@pytest.mark.large
def test_tuning_tries_a_block_in_other_bands_and_tiles():
    function, x = block(48, 3, padding=1), sample(1, 30, 30, 6)
    model = rb.compile(rb.trace(lambda x: function(x)), ["tvm-cpu"], threads=1)
    (kernel,) = rb.tune(model, {"x": x}, budget=600, level="rapid").kernels
    assert kernel.tried >= 8 and not kernel.wrong
    assert relative_error(model(x), np.asarray(function(xp.asarray(x)))) < 1e-6
