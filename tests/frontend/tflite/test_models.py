"""Published TFLite models."""

import numpy as np
import pytest

import rabbet as rb
from tests.support import relative_error, shared_model, shared_samples
from tests.support.tflite import LiteRT, run

ALL_INTEGER = [
    "tiny_resnet8_int8", "tiny_kws_int8", "tiny_vww_int8", "tiny_ad_int8", "coral_mobilenet_v1_025_u8",
    "coral_mobilenet_v2_int8", "tflm_mnist_lstm_int8", "mww_vad_streaming", "tflm_person_detect",
]  # fmt: skip
CONVOLUTIONAL = ["tiny_resnet8_f32", "mp_face_landmark", "deeplabv3_f32"]
ON_EACH = pytest.mark.parametrize("backends", [["reference"], None], ids=["reference", "default"])


def results(name, backends):
    """Each output of each sample, with what is expected of it. Only `reference` itself leaves a layer to it."""
    path = shared_model(name)
    model = rb.compile(rb.load(path), backends=backends)
    for inputs, expected in shared_samples(name):
        model.reset()
        yield from zip(run(model, *inputs), expected or LiteRT(path.read_bytes())(*inputs), strict=True)
    layers = model.explain({spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}).to_dict()["layers"]
    assert any(layer["backend"] == "reference" for layer in layers) == (backends == ["reference"])


@ON_EACH
@pytest.mark.parametrize("name", ALL_INTEGER)
def test_an_integer_model_equals_litert_bit_for_bit(name, backends):
    for got, want in results(name, backends):
        np.testing.assert_array_equal(got, want, strict=True)


@ON_EACH
@pytest.mark.parametrize(
    "name", [*CONVOLUTIONAL, "mp_face_detect_sparse", "tflm_mnist_lstm_f32", "ssd_mobilenet_v1_u8"]
)
def test_a_model_with_float_outputs(name, backends):
    for got, want in results(name, backends):
        assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_a_float_model_on_xla_alone(name):
    for got, want in results(name, ["xla"]):
        assert relative_error(got, want) < 1e-5


@ON_EACH
def test_a_hybrid_model(backends):
    for got, want in results("tiny_kws_hybrid", backends):
        assert np.vdot(got, want) / np.linalg.norm(got) / np.linalg.norm(want) > 0.99
        assert got.argmax() == want.argmax()


@ON_EACH
def test_a_stream_of_32_steps_and_again_after_a_reset(backends):
    path = shared_model("mww_vad_streaming")
    model = rb.compile(rb.load(path), backends=backends)
    with np.load(path.with_name("stream.npz")) as stream:
        inputs, expected = (stream[key] for key in sorted(stream))
    for _ in range(2):
        np.testing.assert_array_equal([model(step) for step in inputs], expected, strict=True)
        model.reset()


def test_a_model_compiled_for_an_accelerator_is_refused_by_name():
    with pytest.raises(rb.UnsupportedError, match=r"ethos-u \(1\)"):
        rb.load(shared_model("tflm_person_detect_vela"))
