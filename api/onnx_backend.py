"""rabbet behind the standard `onnx.backend` interface. Keyword arguments go to `rabbet.compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from rabbet.backends.registry import available_backends
from rabbet.frontend.declarations import flattened
from rabbet.frontend.onnx import from_proto
from rabbet.graph import BackendUnavailableError, InputError
from rabbet.runtime.model import compile

_CPU_BACKENDS = ("tvm-cpu", "xla", "reference")


class PreparedModel(BackendRep):
    """A model that is ready to run. A sequence is passed as a list, and an empty optional as None."""

    def __init__(self, proto: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model = compile(from_proto(proto), **options)
        self._order = [x.name for x in proto.graph.output]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position and by name, for inputs in a list or a dict."""
        model = self._model
        names, declarations = [spec.name for spec in model.inputs], model.network.declarations
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            inputs = dict(zip(names, given, strict=True)) if len(given) == len(names) else {}
        if inputs.keys() - {spec.name for spec in model.network.overridable} != set(names):
            raise InputError(f"the model takes {len(names)} inputs: {', '.join(names)}")
        arrays = {
            name: onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for name, x in inputs.items()
        }
        results = model.run(flattened(arrays, declarations))
        named: Any = namedtupledict("Outputs", self._order)
        outputs: tuple[Any, ...] = named(*(declarations[x.name].gathered(x.name, results) for x in model.outputs))
        return outputs


class RabbetBackend(Backend):
    """On "CPU", the host's backends are used; on "CUDA", the best that the machine has."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device.partition(":")[0] == "CUDA" and "tvm-cuda" in available_backends())

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise BackendUnavailableError(f"this machine has no device {device!r}; use 'CPU'")
        if device == "CPU" and options.get("backends") is None:
            options["backends"] = [name for name in available_backends() if name in _CPU_BACKENDS]
        if index := device.partition(":")[2]:
            options["device"] = int(index)
        return PreparedModel(model, options)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        sources, results = ([onnx.ValueInfoProto(name=x) for x in names if x] for names in (node.input, node.output))
        opset = options.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        graph = onnx.helper.make_graph([node], node.op_type, sources, results)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, opset)])
        given = inputs if isinstance(inputs, Mapping) else dict(zip([x.name for x in sources], inputs, strict=True))
        return cls.prepare(model, device, **options).run({name: np.asarray(x) for name, x in given.items()})


is_compatible = RabbetBackend.is_compatible
prepare = RabbetBackend.prepare
run_model = RabbetBackend.run_model
run_node = RabbetBackend.run_node
supports_device = RabbetBackend.supports_device
