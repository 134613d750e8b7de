"""The transports, each of which sends one HTTP request and returns its whole response.

A transport raises `OSError` when it gets no response. It never sends a request twice, since the job may have run.
"""
