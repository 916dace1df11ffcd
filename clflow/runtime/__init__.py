"""Devices, programs, pools, submission and completion: the only package that imports pyopencl."""
