"""ONNX Runtime's values and IO binding on a CUDA device."""

import numpy as np
import onnx
import pytest

from rabbet.compat import onnxruntime as ours

pytestmark = pytest.mark.gpu

CPU = "CPUExecutionProvider"
X, ROWS = np.float32([[1, 2, 3], [4, 5, 6]]), np.int64([1])


def serialized(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 19]> {graph}').SerializeToString()


TWO = serialized(
    """g (float[n, 3] x, int64[m] rows) => (float[n, 3] y, float[m, 3] picked)
    { y = Add (x, x) picked = Gather (x, rows) }"""
)
WEIGHTED = serialized("g (float[3] x) => (float[3] y) <float[3] w = {1, 2, 3}> { y = Mul (x, w) }")


def test_binding_on_cuda():
    import cupy

    found = ours.InferenceSession(TWO, providers=[("CUDAExecutionProvider", {"device_id": 0})])
    assert (found.get_providers(), ours.get_device()) == (["CUDAExecutionProvider", CPU], "GPU")
    assert {"cupy", "tvm-cuda"} <= set(found.rabbet_model.backends) - set(
        ours.InferenceSession(TWO).rabbet_model.backends
    )
    binding, x, y = found.io_binding(), cupy.asarray(X), cupy.zeros_like(X)
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data.ptr)
    binding.bind_cpu_input("rows", ROWS)
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data.ptr)
    binding.bind_output("picked", "cuda")
    for scale in (1, 2, 3, 4):
        x[...] = cupy.asarray(scale * X)
        binding.synchronize_inputs()
        found.run_with_iobinding(binding)
        assert [value.device_name() for value in binding.get_outputs()] == ["cuda", "cuda"]
        assert binding.get_outputs()[0].data_ptr() == y.data.ptr
        assert [z.tolist() for z in binding.copy_outputs_to_cpu()] == [(2 * scale * X).tolist(), [[*scale * X[1]]]]
    binding.bind_output("picked")
    found.run_with_iobinding(binding)
    assert binding.get_outputs()[1].device_name() == "cpu"


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", CPU])
def test_values_on_cuda(provider):
    import cupy

    found, x = ours.InferenceSession(WEIGHTED, providers=[provider]), ours.OrtValue.ortvalue_from_numpy(X[0], "cuda", 0)
    (y,) = found.run(None, {"x": x})
    assert (type(y), y.tolist(), x.device_name()) == (np.ndarray, [1, 4, 9], "cuda")
    x.update_inplace(X[1])
    binding, y = found.io_binding(), ours.OrtValue.ortvalue_from_shape_and_type([3], np.float32, "cuda", 0)
    binding.bind_ortvalue_input("x", ours.OrtValue.from_dlpack(cupy.from_dlpack(x)))
    binding.bind_ortvalue_output("y", y)
    found.run_with_iobinding(binding)
    assert y.numpy().tolist() == [4, 10, 18]


def test_a_stream_of_the_caller_s_and_outputs_that_feed_the_next_run():
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    found = ours.InferenceSession(WEIGHTED, providers=[CPU])
    found.set_providers(["CUDAExecutionProvider"], [{"user_compute_stream": str(stream.ptr), "use_tf32": 1}])
    assert found.rabbet_model.settings.precision == "tf32"
    with stream:
        x = cupy.ones(3, "float32")
    binding = found.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [3], x.data.ptr)
    for _ in range(3):
        binding.bind_output("y", "cuda")
        found.run_with_iobinding(binding)
        binding.bind_ortvalue_input("x", binding.get_outputs()[0])
    assert binding.copy_outputs_to_cpu()[0].tolist() == [1, 8, 27]
