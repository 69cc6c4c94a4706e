"""The inner modules of ONNX Runtime that packages import from. Here all three are one."""

from rabbet.compat.onnxruntime.capi import onnxruntime_pybind11_state

_pybind_state = onnxruntime_inference_collection = onnxruntime_pybind11_state
