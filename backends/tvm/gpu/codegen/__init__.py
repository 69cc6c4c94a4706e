"""What schedules write a thread's code with, and the way from that code to CUDA or OpenCL source."""
