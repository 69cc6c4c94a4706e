"""Algorithms for specs, from cuBLASLt, cuDNN and the CUDA generator, and picking among them on the device.

Only `cublaslt` imports a CUDA package as it loads.
"""
