"""ONNX Runtime's Python interface, on rabbet."""

from rabbet.compat.onnxruntime.binding import IOBinding
from rabbet.compat.onnxruntime.environment import (
    get_build_info,
    get_version_string,
    has_collective_ops,
    no_effect,
    print_debug_info,
    register_execution_provider_library,
    set_default_logger_severity,
    set_global_thread_pool_sizes,
    set_seed,
)
from rabbet.compat.onnxruntime.metadata import ModelMetadata, NodeArg
from rabbet.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtArenaCfg,
    OrtMemoryInfo,
    OrtMemType,
    RunOptions,
    SessionOptions,
)
from rabbet.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from rabbet.compat.onnxruntime.session import InferenceSession
from rabbet.compat.onnxruntime.values import OrtDevice, OrtValue, copy_tensors

__version__ = version = get_version_string()
package_name = "onnxruntime"

SessionIOBinding = IOBinding
create_and_register_allocator = create_and_register_allocator_v2 = preload_dlls = no_effect
disable_telemetry_events = enable_telemetry_events = no_effect
set_default_logger_callback = set_default_logger_verbosity = no_effect

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "register_execution_provider_library",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

# It repeats the names above, and so comes last.
from rabbet.compat.onnxruntime import capi as capi  # noqa: E402
