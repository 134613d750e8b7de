"""Many machines' devices, on Ray. Only `--ray` imports this.

On each node, one actor (`actor`, `store`) runs the supervisor that a single machine runs. The front end has a stand-in
for each part of that: `manager`, `device`, `execution` and `residency`. They talk through `node`, in `calls`.
"""
