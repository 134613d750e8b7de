"""This package turns a graph into a schedule of kernel launches for a CUDA or OpenCL device.

It touches no driver.
"""
