"""Kokoro reads the phases of rounding noise in a spectrum, so it is judged in two parts: up to that, and from it on."""

import numpy as np
import onnx
import onnxruntime
import pytest

import rabbet as rb
from benchmarks.agreement import relative_error
from benchmarks.workloads import WORKLOADS


@pytest.mark.large
def test_kokoro_agrees_with_onnx_runtime_before_and_after_its_spectrum():
    workload = WORKLOADS["kokoro"]
    proto, request = onnx.load(workload.path()), next(workload.requests(np.random.default_rng(0)))
    graph = proto.graph
    (transform,) = (node for node in graph.node if node.op_type == "STFT")
    graph.input.append(onnx.helper.make_tensor_value_info("given", onnx.TensorProto.FLOAT, [1, "frames", 11, 2]))
    graph.output.append(onnx.ValueInfoProto(name=transform.output[0]))

    def peer(feeds):
        return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)

    _, spectrum = peer(request | {"given": np.zeros((1, 1, 11, 2), np.float32)})
    for node in graph.node:
        node.input[:] = ["given" if name == transform.output[0] else name for name in node.input]
    feeds = request | {"given": spectrum}
    (sound, own_spectrum), (wanted, _) = rb.compile(rb.load(proto)).run(feeds).values(), peer(feeds)
    # The spectrum is of the sines of angles up to 15,000, where one ulp is 1e-3.
    assert relative_error(own_spectrum, spectrum) < 1e-2
    assert relative_error(sound, wanted) < 1e-4
