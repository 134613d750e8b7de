"""How ops are computed on CUDA and OpenCL devices: a graph goes in, and a schedule of launches comes out.

Nothing here touches a driver.
"""
