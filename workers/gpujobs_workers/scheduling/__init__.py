"""Queues for workers, and the execution of a job on a device. This runs in the front end."""
