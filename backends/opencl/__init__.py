"""OpenCL through pyopencl: the machine's devices, a memory space on each, and compiled kernels."""
