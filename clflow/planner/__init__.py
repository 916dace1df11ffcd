"""Turns a graph into a plan: steps, queues, memory slots and waits. It never calls OpenCL."""
