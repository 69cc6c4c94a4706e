"""Algorithms for specs, from cuBLASLt, cuDNN and the CUDA generator, and picking among them on the device."""
