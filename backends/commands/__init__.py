"""Queueing a plan's work on a GPU from native code: what CUDA and OpenCL share."""
