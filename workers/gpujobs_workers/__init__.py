"""Processes and devices.

`child` and `backends` run in the workers. The rest loads no driver, and runs in the front end or on both sides.
"""
