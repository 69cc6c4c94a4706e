"""`verify` and `save` on every published model that runs, on the default backends."""

import numpy as np
import pytest

import rabbet as rb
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
    network.save(tmp_path / "model.rabbet", inputs)
    with rb.compile(network) as model, rb.compile(rb.load(tmp_path / "model.rabbet")) as saved:
        verdict = rb.verify(model, inputs)
        assert verdict.ok, verdict
        assert [x.quantization for x in saved.outputs] == [x.quantization for x in model.outputs]
        assert saved.explain(inputs).plan.layers == model.explain(inputs).plan.layers
        # The second call shows the state.
        for _ in range(2):
            np.testing.assert_equal(saved.run(inputs), model.run(inputs))
