"""`verify`, `save` and each command on every published model that runs, on the default backends."""

import json

import numpy as np
import pytest

import rabbet as rb
from rabbet.cli import main
from tests.support import shared_model, shared_samples

MODELS = """
    coral_mobilenet_v1_025_u8 coral_mobilenet_v2_int8 deeplabv3_f32 dtln1_onnx magika mnist_cntk mp_face_detect_sparse
    mp_face_landmark mww_vad_streaming silero_vad ssd_mobilenet_v1_u8 tflm_mnist_lstm_f32 tflm_mnist_lstm_int8
    tflm_person_detect tiny_ad_int8 tiny_kws_hybrid tiny_kws_int8 tiny_resnet8_f32 tiny_resnet8_int8 tiny_vww_int8
    ultraface
"""


@pytest.mark.parametrize("name", MODELS.split())
def test_verify_finds_nothing_and_saving_changes_nothing(name, tmp_path):
    network = rb.load(shared_model(name))
    inputs = dict(zip((spec.name for spec in network.inputs), next(shared_samples(name))[0], strict=True))
    network.save(tmp_path / "model.rabbet")
    with rb.compile(network) as model, rb.compile(rb.load(tmp_path / "model.rabbet")) as saved:
        verdict = rb.verify(model, inputs)
        assert verdict.ok, verdict
        assert [x.quantization for x in saved.outputs] == [x.quantization for x in model.outputs]
        assert saved.explain(inputs).plan.layers == model.explain(inputs).plan.layers
        # The second call shows the state.
        for _ in range(2):
            np.testing.assert_equal(saved.run(inputs), model.run(inputs))


COMMANDS = [
    "run -o out.npz",
    "bench --seconds 0",
    "explain --details --source --html plan.html --dot plan.dot",
    "profile --runs 1 --html profile.html --trace trace.json",
    "verify",
    "tune --budget 0.001 --level rapid",
]


@pytest.mark.parametrize("name", MODELS.split())
def test_every_command_works(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = shared_model(name)
    for command in COMMANDS:
        first, *options = command.split()
        assert main([first, str(path), str(path.with_name("input_0.npz")), *options, "--json"]) == 0, command
        assert json.loads(capsys.readouterr().out)
    assert {x.name for x in tmp_path.iterdir()} == {"out.npz", "plan.html", "plan.dot", "profile.html", "trace.json"}
