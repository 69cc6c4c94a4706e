import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from scipy.special import softmax

import rabbet as rb
from examples import encoder, pipeline
from tests.support import random, relative_error


def test_the_encoder_agrees_with_its_onnx_file():
    inputs = encoder.tokenize(["A cat sits on the mat.", "A kitten is lying on a small rug.", "Shares fell."])
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    (want,) = session.run(None, {**inputs, "token_type_ids": np.zeros_like(inputs["input_ids"])})

    got = rb.compile(encoder.load_encoder()).run(inputs)

    assert relative_error(got["tokens"], want) < 1e-5
    cat, kitten, shares = got["sentences"]
    assert cat @ kitten > 0.5 > cat @ shares


def save_classifier(path):
    nodes = [
        helper.make_node("Conv", ["image", "filters"], ["features"], strides=[2, 2]),
        helper.make_node("Relu", ["features"], ["active"]),
        helper.make_node("GlobalAveragePool", ["active"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["logits"]),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 16, 16])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(
        nodes, "classifier", [image], [logits], [numpy_helper.from_array(random(10, 3, 3, 3), "filters")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    path.write_bytes(model.SerializeToString())


def test_the_pipeline_agrees_with_pillow_and_onnx_runtime(tmp_path, capsys):
    save_classifier(path := tmp_path / "classifier.onnx")
    photo = random(40, 50, 3, dtype="uint8")
    planes = [Image.fromarray(plane.astype("float32")) for plane in np.moveaxis(photo[:, 5:45], -1, 0)]
    image = np.stack([plane.resize((16, 16), Image.Resampling.BILINEAR) for plane in planes], axis=-1)
    image = ((image / 255 - pipeline.MEAN) / pipeline.DEVIATION).transpose(2, 0, 1)[None]
    want = softmax(onnxruntime.InferenceSession(path).run(None, {"image": image})[0][0])

    best = rb.compile(pipeline.pipeline(rb.load(path), size=16))(photo)

    np.testing.assert_array_equal(best["classes"], np.argsort(-want)[:5])
    assert relative_error(best["probabilities"], want[best["classes"]]) < 1e-5

    Image.fromarray(photo).save(tmp_path / "photo.png")
    pipeline.main([str(path), str(tmp_path / "photo.png"), "--size", "16"])
    assert capsys.readouterr().out.splitlines()[0] == f"{want.max():6.1%}  class {want.argmax()}"
