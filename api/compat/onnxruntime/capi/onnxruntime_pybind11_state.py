"""The package's names, and its exception classes, which ONNX Runtime offers only here."""

from rabbet.compat.onnxruntime import *  # noqa: F403
from rabbet.compat.onnxruntime import InferenceSession
from rabbet.compat.onnxruntime.errors import *  # noqa: F403

Session = InferenceSession
