"""Shared buffers, files in the data directory, and the limit on the memory that requests hold."""
