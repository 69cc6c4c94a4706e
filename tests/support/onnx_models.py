"""Writing small ONNX models, and running them with rabbet and with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import rabbet as rb
from rabbet.frontend.onnx import from_proto

MICROSOFT = "com.microsoft"


def parse(graph, opset=19, **weights):
    """A model from ONNX's text syntax, with these arrays as initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "{MICROSOFT}": 1]>'
    model = onnx.parser.parse_model(f"{header} {graph}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def one_node(op, *inputs, opset=19, outputs=1, fed=1, domain="", **attributes):
    """A model of one node and its feeds: the first `fed` inputs. The rest are initializers; None is left out."""
    names = ["" if x is None else f"in{place}" for place, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {name: arrays[name] for name in names[:fed] if name}
    node = onnx.helper.make_node(op, names, [f"out{place}" for place in range(outputs)], domain=domain, **attributes)
    graph = onnx.helper.make_graph(
        [node],
        op,
        [_declared(name, x) for name, x in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output],
        [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid(MICROSOFT, 1)]
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def _declared(name, x):
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)


def compiled(model, backends=("reference",)):
    return rb.compile(from_proto(model), backends=backends)


def judge(model):
    """ONNX Runtime, as a function from feeds to a list of outputs. `model` is a proto or a path."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )
    return lambda feeds: session.run(None, feeds)


def assert_agrees(model, *feeds, backends=("reference",), tolerance=2e-5):
    """rabbet gives what ONNX Runtime gives, for each set of feeds. Returns the compiled model."""
    ours, theirs = compiled(model, backends), judge(model)
    for inputs in feeds:
        for got, want in zip(ours.run(inputs).values(), theirs(inputs), strict=True):
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)
    return ours
