"""Published models, exported: for this machine through the module, and for three Arm cores through the C example."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import rabbet as rb
from tests.api.test_published_models import MODELS
from tests.runtime.exporting.test_targets import ARM, on_arm
from tests.support import relative_error, shared_model, shared_samples
from tests.support.exported import module_of
from tests.support.onnx_models import judge
from tests.support.tflite import LiteRT

pytestmark = pytest.mark.large


def on_host(network, folder, **options):
    module = module_of(rb.export(network, folder, **options))
    names = [x.name for x in module.inputs]
    return lambda inputs: module.Context().run(dict(zip(names, inputs, strict=True))).values()


@pytest.mark.parametrize("name", MODELS.split())
@pytest.mark.parametrize("target", ["host", *ARM])
def test_a_shared_model(target, name, tmp_path):
    path = shared_model(name)
    run = on_host(rb.load(path), tmp_path) if target == "host" else on_arm(rb.load(path), target, tmp_path)
    for inputs, expected in shared_samples(name):
        for got, want in zip(run(inputs), expected or LiteRT(path.read_bytes())(*inputs), strict=True):
            if want.dtype.kind == "f":
                assert relative_error(got, want) < (1e-4 if path.suffix == ".onnx" else 1e-5)
            else:
                np.testing.assert_array_equal(got, want, strict=True)


def test_silero_at_both_of_its_rates(tmp_path):
    path = shared_model("silero_vad")
    run, rng = on_host(rb.load(path), tmp_path), np.random.default_rng(0)
    for rate, batch, samples in ((8000, 1, 288), (16000, 3, 576)):
        inputs = [rng.standard_normal((batch, samples), "f"), np.zeros((2, batch, 128), "f"), np.array(rate)]
        check_against_onnx_runtime(run, path, inputs)


def test_minilm_at_several_lengths(tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    run, rng = on_host(rb.load(path), tmp_path), np.random.default_rng(0)
    for shape in ((1, 1), (1, 7), (3, 33), (1, 128), (1, 512)):
        ids = rng.integers(1000, 20000, shape)
        check_against_onnx_runtime(run, path, [ids, np.ones_like(ids), np.zeros_like(ids)])


def test_piper_whose_length_depends_on_its_text(tmp_path):
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    run, rng = on_host(rb.load(path), tmp_path), np.random.default_rng(0)
    for length in (1, 4, 11, 40):
        inputs = [rng.integers(1, 60, (1, length)), np.array([length]), np.float32([0, 1, 0])]
        check_against_onnx_runtime(run, path, inputs)


def check_against_onnx_runtime(run, path, inputs):
    expected = judge(path)({x.name: y for x, y in zip(rb.load(path).inputs, inputs, strict=True)})
    for got, want in zip(run(inputs), expected, strict=True):
        assert relative_error(got, want) < 1e-4
