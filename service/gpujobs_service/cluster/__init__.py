"""Serves the devices of many machines through Ray. Only `--ray` imports this package.

On each node, one actor (`actor`, `node_store`) runs the supervisor that a single machine runs. The front end has a
proxy for each part of that: `manager`, `device`, `execution` and `residency`. The proxies reach the actor through
`node`, with the messages in `calls`.
"""
