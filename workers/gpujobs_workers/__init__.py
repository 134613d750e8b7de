"""Processes and devices.

The modules at this level run in the front end and load no driver. `child` and `backends` run in the workers.
"""
