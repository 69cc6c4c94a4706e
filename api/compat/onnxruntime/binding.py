"""`IOBinding`: the inputs and output buffers of a session's runs, on the host or on a CUDA device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rabbet.compat.onnxruntime.values import OrtDevice, OrtValue, as_dtype, on_host

if TYPE_CHECKING:
    from rabbet.compat.onnxruntime.session import InferenceSession


class IOBinding:
    def __init__(self, session: "InferenceSession") -> None:
        self.session = session
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, OrtValue | OrtDevice] = {}
        """For each output, its buffer, or the device on which each run makes a new one."""
        self.results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        inputs = (*self.session.get_inputs(), *self.session.get_overridable_initializers())
        if not any(x.name == name and x.type.startswith("tensor") for x in inputs):
            raise RuntimeError(f"the model has no input {name!r} that is a tensor")
        self.inputs[name] = np.asarray(arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.inputs[name] = OrtDevice.make(device_type, device_id).at(buffer_ptr, shape, as_dtype(element_type))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue.contents

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = OrtDevice.make(device_type, device_id)
        if buffer_ptr is None:
            self.outputs[name] = device
            self.results[name] = OrtValue(None)
        elif element_type is None or shape is None:
            raise ValueError("a buffer_ptr needs its element_type and its shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(device.at(buffer_ptr, shape, as_dtype(element_type))))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = self.results[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return list(self.results.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        found = [x.contents for x in self.results.values()]
        return [x.copy() if isinstance(x, np.ndarray) else on_host(x) for x in found]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self.results.clear()

    def synchronize_inputs(self) -> None:
        """Wait for all the work on the session's device, which may still be writing the inputs."""
        self.session._synchronize()

    def synchronize_outputs(self) -> None:
        """A run has already waited for its outputs."""
