"""Published models, each on one GPU backend alone: no layer may fall back."""

import numpy as np
import pytest

import rabbet as rb
from tests.support import need_backend, relative_error, shared_model, shared_samples

SMALL = ["mnist_cntk", "tiny_kws_int8"]
LARGER = [
    "tiny_resnet8_f32", "tiny_resnet8_int8", "tiny_vww_int8", "tiny_ad_int8", "tflm_person_detect",
    "coral_mobilenet_v1_025_u8", "coral_mobilenet_v2_int8", "deeplabv3_f32", "mp_face_landmark",
    "mp_face_detect_sparse", "ultraface", "magika",
]  # fmt: skip
RUNS = [
    *(("tvm-opencl", name) for name in SMALL),
    *(pytest.param("tvm-opencl", name, marks=pytest.mark.gpu) for name in LARGER),
    *(pytest.param("tvm-cuda", name, marks=pytest.mark.gpu) for name in SMALL + LARGER),
]


@pytest.mark.parametrize(("backend", "name"), RUNS)
def test_the_whole_model_runs_on_the_device(backend, name):
    need_backend(backend)
    network = rb.load(shared_model(name))
    model = rb.compile(network, backends=[backend])
    arrays, expected = next(shared_samples(name))
    inputs = {spec.name: x for spec, x in zip(model.inputs, arrays, strict=True)}
    expected = expected or rb.compile(network, backends=["reference"]).run(inputs).values()
    for got, want in zip(model.run(inputs).values(), expected, strict=True):
        if want.dtype.kind == "f":
            assert relative_error(got, want) < 1e-4
        else:
            np.testing.assert_array_equal(got, want, strict=True)
