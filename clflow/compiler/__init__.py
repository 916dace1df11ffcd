"""Turns nodes into fused OpenCL kernels. It knows a device only as data, and never calls OpenCL."""
