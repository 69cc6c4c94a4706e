"""The GPU schedules, and the two backends that share them: `tvm-cuda` and `tvm-opencl`."""
