"""Small ONNX models that other engines got wrong, each with its right answer, on every backend."""

import numpy as np
import pytest

import rabbet as rb
from rabbet.backends import registry
from rabbet.lowering.backend import Claim, Fit
from tests.support import BACKENDS, need_backend
from tests.support.onnx_models import compiled, one_node, parse

NAN = np.nan


@pytest.fixture(params=BACKENDS)
def backends(request):
    """The backend under test, with `reference` for the layers that it does not claim."""
    need_backend(request.param)
    return list(dict.fromkeys([request.param, "reference"]))


def floats(*rows):
    return np.array(rows, np.float32)


def image(rows):
    return np.array(rows, np.float32)[None, None]


def assert_gives(got, want):
    np.testing.assert_allclose(np.squeeze(got).astype(float), np.squeeze(want), rtol=1e-6)


def case(name, op, inputs, want, **options):
    return pytest.param(op, inputs, options, want, id=name)


ONE_TO_FIVE = image([1, 2, 3, 4, 5])
SPREAD = [image([1, 2, 3]), image([1, 10, 100])]
WIDEN = [image([0, 3]), None, None, np.array([1, 1, 4])]
TWELVE = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "want"),
    [
        case(
            "same with dilation",
            "Conv",
            [ONE_TO_FIVE, image([1, 1, 1])],
            [4, 6, 9, 6, 8],
            dilations=[2],
            auto_pad="SAME_UPPER",
        ),
        case(
            "ceil overhang",
            "AveragePool",
            [ONE_TO_FIVE],
            [1.5, 3.5, 5],
            kernel_shape=[2],
            strides=[2],
            ceil_mode=1,
            count_include_pad=1,
        ),
        case(
            "transposed upper", "ConvTranspose", SPREAD, [1, 10, 102, 20, 203, 30], strides=[2], auto_pad="SAME_UPPER"
        ),
        case(
            "transposed lower", "ConvTranspose", SPREAD, [10, 102, 20, 203, 30, 300], strides=[2], auto_pad="SAME_LOWER"
        ),
        case(
            "fractional resize",
            "Resize",
            [image(np.arange(9).reshape(3, 3)), None, floats(1, 1, 1.5, 1.5)],
            [[0, 0, 1, 2], [0, 0, 1, 2], [3, 3, 4, 5], [6, 6, 7, 8]],
        ),
        case(
            "align corners",
            "Resize",
            WIDEN,
            [0, 1, 2, 3],
            mode="linear",
            coordinate_transformation_mode="align_corners",
        ),
        case("asymmetric", "Resize", WIDEN, [0, 1.5, 3, 3], mode="linear", coordinate_transformation_mode="asymmetric"),
        case("half pixel", "Resize", WIDEN, [0, 0.75, 2.25, 3], mode="linear"),
        case("NaN through relu", "Relu", [floats(NAN, 1, NAN, -2)], [NAN, 1, NAN, 0]),
        case("NaN is above no threshold", "ThresholdedRelu", [floats(NAN, 2)], [0, 2]),
        case("NaN is shrunk", "Shrink", [floats(NAN, 2)], [0, 2]),
        case("NaN through max", "Max", [floats(NAN, 1), floats(1, NAN)], [NAN, NAN], fed=2),
        case("NaN through clip", "Clip", [floats(NAN, 7), np.float32(0), np.float32(6)], [NAN, 6]),
        case(
            "NaN through a pool",
            "MaxPool",
            [image([1, NAN, NAN, 2, 3, 4])],
            [NAN, NAN, 4],
            kernel_shape=[2],
            strides=[2],
        ),
        case("NaN through a reduction", "ReduceMax", [floats([NAN, 1], [2, NAN]), np.array([1])], [NAN, NAN]),
        case("half-precision mean", "ReduceMean", [np.full(4096, 100, np.float16)], 100),
        case(
            "half-precision norm",
            "LayerNormalization",
            [np.float16([300, -300] * 2), np.ones(4, np.float16)],
            [1, -1] * 2,
        ),
        case("old softmax", "Softmax", [np.zeros((1, 3, 4), np.float32)], np.full((3, 4), 1 / 12), opset=11),
        case("negative indices", "GatherND", [TWELVE, np.array([[-1, -1], [0, -2]])], [11, 2], fed=2),
        case("64 bits", "Add", [np.array([2**32]), np.array([0])], 2**32, fed=2),
        case("division by zero", "Div", [np.int32([5, 0]), np.int32([0, 0])], [0, 0], fed=2),
    ],
)
def test_one_operator(backends, op, inputs, options, want):
    model, feeds = one_node(op, *inputs, **options)
    assert_gives(compiled(model, backends)(**feeds), want)


@pytest.mark.parametrize(
    ("mode", "pool", "sign", "want"),
    [
        ("constant", "MaxPool", -1, [[0, 0], [0, 0]]),
        ("constant", "AveragePool", 1, [[0.25, 0.5], [0.75, 1]]),
        ("reflect", "AveragePool", 1, [[2.5, 2.5], [2.5, 2.5]]),
    ],
)
def test_a_pad_before_a_pool(backends, mode, pool, sign, want):
    nodes = f'p = Pad <mode = "{mode}"> (x, pads)  y = {pool} <kernel_shape = [2, 2], strides = [2, 2]> (p)'
    model = parse(f"g (float[1, 1, 2, 2] x) => (y) {{ {nodes} }}", pads=[0, 0, 1, 1] * 2)
    assert_gives(compiled(model, backends)(sign * image([[1, 2], [3, 4]])), want)


IN_USE = parse(
    """g (float[1, 1, 1, 2] x) => (c, y, z) {
        c = Conv (x, w)  y = BatchNormalization <epsilon = 0.0> (c, three, one, zero, one)  z = Relu (c)
    }""",
    w=image([[2]]), three=floats(3), one=floats(1), zero=floats(0),
)  # fmt: skip


def test_a_tensor_in_use_is_not_fused_away(backends):
    assert_gives(compiled(IN_USE, backends)(image([[-1, 2]])), [[-2, 4], [-5, 13], [0, 4]])


def test_a_tensor_in_use_is_there_for_a_relu_on_another_backend(backends, monkeypatch, tmp_path):
    stack = registry.entry(backends[0]).stack

    def claim(backend, group, real=stack.claim):
        return Claim(Fit.NO, "not here") if group[0].layers[0].op == "Relu" else real(backend, group)

    monkeypatch.setattr(stack, "claim", claim)
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    other = "xla" if backends == ["reference"] else "reference"
    model = compiled(IN_USE, [backends[0], other])
    assert {layer["op"]: layer["backend"] for layer in model.explain().to_dict()["layers"]}["Relu"] == other
    assert_gives(model(image([[-1, 2]])), [[-2, 4], [-5, 13], [0, 4]])


def test_nan_through_a_fused_relu(backends):
    model = parse("g (float[1, 1, 1, 4] x) => (y) { c = Conv (x, w)  y = Relu (c) }", w=image([[1]]))
    assert_gives(compiled(model, backends)(image([[NAN, 1, NAN, -2]])), [NAN, 1, NAN, 0])


def test_clamps_merge_in_float64(backends):
    model = parse("g (double[3] x) => (y) { r = Relu (x)  y = Clip (r, low, high) }", low=-1.0, high=1.0)
    np.testing.assert_array_equal(compiled(model, backends)(np.array([-2, 0.5, 3])), [0, 0.5, 1], strict=True)


def test_an_index_out_of_range(backends):
    model, feeds = one_node("GatherND", TWELVE, np.array([[3, 0]]), fed=2)
    with pytest.raises(rb.InputError, match="out of range"):
        compiled(model, backends)(**feeds)


def test_a_fused_gather_keeps_its_indices(backends):
    model = parse("g (float16[4, 4] x, int64[1] i) => (y) { t = Add (x, one)  y = Gather (t, i) }", one=np.float16(1))
    rows = np.arange(4, dtype=np.float16).repeat(4).reshape(4, 4)
    assert_gives(compiled(model, backends)(rows, np.array([2])), [3, 3, 3, 3])


def test_the_faint_bins_of_a_spectrogram_keep_their_phase():
    signal = (0.1 + 1e-7 * np.sin(np.arange(400) / 30)).astype(np.float32)
    window = np.hanning(21)[:20].astype(np.float32)
    model, feeds = one_node("STFT", signal[None, :, None], np.int64(5), window, np.int64(20))
    (got,) = compiled(model).run(feeds).values()
    want = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(signal.astype(float), 20)[::5] * window)
    np.testing.assert_allclose(got[0, ..., 0] + 1j * got[0, ..., 1], want, rtol=1e-4)
