"""Published ONNX models. The hub's largest run with `pytest -m large`."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import rabbet as rb
from benchmarks import models
from tests.support import relative_error, shared_model, shared_samples
from tests.support.onnx_models import judge

ON_EACH = pytest.mark.parametrize("backends", [["reference"], ["xla"], None], ids=["reference", "xla", "default"])


def assert_runs(path, backends, samples):
    """Each sample is inputs, and the outputs expected or None to ask ONNX Runtime."""
    model = rb.compile(rb.load(path), backends=backends)
    for inputs, expected in samples:
        feeds = {spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}
        for got, want in zip(model.run(feeds).values(), expected or judge(path)(feeds), strict=True):
            assert got.dtype == want.dtype
            assert relative_error(got, want) < 1e-4
        used = {layer["backend"] for layer in model.explain(feeds).to_dict()["layers"]}
        assert ("reference" in used) == (backends == ["reference"])


@ON_EACH
@pytest.mark.parametrize("name", ["mnist_cntk", "ultraface", "magika", "silero_vad", "dtln1_onnx"])
def test_a_small_model(name, backends):
    assert_runs(shared_model(name), backends, shared_samples(name))


def test_silero_at_its_other_rate():
    (audio, state, rate), _ = next(shared_samples("silero_vad"))
    samples = [([audio[:, :288], state, np.array(8000)], None), ([audio, state, rate], None)]
    assert_runs(shared_model("silero_vad"), ["xla"], samples)


@ON_EACH
@pytest.mark.parametrize(
    "name", ["resnet50", *(pytest.param(name, marks=pytest.mark.large) for name in ("vit", "distilbert"))]
)
@pytest.mark.torch
def test_an_export_from_pytorch(name, backends):
    exported = models.load(name)
    assert_runs(exported.path, backends, [(exported.inputs, None)])


@ON_EACH
def test_minilm_at_three_lengths(backends):
    samples = [models.tokens(length) for length in (7, 33, 128)]
    samples[1][1][:, 20:] = 0
    assert_runs(models.load("minilm").path, backends, [(inputs, None) for inputs in samples])


@pytest.mark.large
@ON_EACH
def test_piper_whose_length_depends_on_its_text(backends):
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    texts = [np.random.default_rng(0).integers(1, 60, (1, length)) for length in (12, 19)]
    # Scales of 0 turn its noise off.
    assert_runs(path, backends, [([text, np.array([text.size]), np.float32([0, 1, 0])], None) for text in texts])
