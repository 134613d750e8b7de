"""The calls to Ray itself: connecting, listing nodes, and starting an actor that holds a node's GPUs."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import gpujobs
from gpujobs.core.errors import DeviceUnavailable
from gpujobs_service.cluster.actor import NodeActor
from gpujobs_service.cluster.transport import Actor

log = logging.getLogger("gpujobs")

_CONNECT_S = 5
_RELEASE_POLLS, _POLL_S = 20, 0.25
_MOST_CALLS = 100_000
"""The lanes already limit concurrent calls. Ray's own limit would hold up the heartbeat."""


class Member(NamedTuple):
    """One of Ray's nodes. It gets a new `id` each time that it is started."""

    id: str
    name: str
    gpus: int
    is_ours: bool
    """Whether the front end runs on it."""


def connect(address: str) -> None:
    """Connect to Ray. This blocks, and raises `ConnectionError` if it fails."""
    try:
        if address != "auto":  # Ray would go on trying for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
        with contextlib.chdir("/"):  # Ray has every node import from the folder that it is started in.
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, configure_logging=False)
    except (OSError, RuntimeError, RayError) as error:
        raise ConnectionError(" ".join(str(error).split())) from None
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.excepthook = sys.__excepthook__


async def list_members(labels: Mapping[str, str]) -> list[Member] | None:
    """List the usable nodes, or return None if Ray's head does not answer.

    By Ray's convention, a node with neither CPUs nor GPUs is to run no work.
    """
    try:
        nodes = await asyncio.to_thread(ray.nodes)
    except RayError:
        return None
    ours = ray.get_runtime_context().get_node_id()
    if not any(node["NodeID"] == ours and node["Alive"] for node in nodes):
        # Ray cannot be connected to twice, so the way back is a restart, which a supervisor such as Docker will do.
        log.error("stopping, because Ray has ended on this machine")
        signal.raise_signal(signal.SIGTERM)
        return None
    return [
        Member(node["NodeID"], _name(node), int(node["Resources"].get("GPU", 0)), node["NodeID"] == ours)
        for node in nodes
        if node["Alive"] and labels.items() <= node["Labels"].items() and node["Resources"].keys() & {"CPU", "GPU"}
    ]


async def start_actor(member: Member, wanted_gpus: int) -> tuple[Actor, int]:
    """Start the node's actor. Return it, and the number of GPUs that it holds."""
    there = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(member.id, soft=False)}
    try:
        # This also waits for a frozen node to thaw, before which its GPUs would look taken.
        version = await ray.remote(_version).options(max_retries=0, **there).remote()
    except RayError as error:
        raise DeviceUnavailable(f"it cannot run gpujobs: {str(error).strip().splitlines()[-1]}") from None
    if version != gpujobs.__version__:
        raise DeviceUnavailable(f"it has gpujobs {version}, but the front end has {gpujobs.__version__}")
    gpus = await _free_gpus(member, wanted_gpus)
    options = {"num_gpus": gpus, "max_concurrency": _MOST_CALLS, "enable_task_events": False, **there}
    return await asyncio.to_thread(ray.remote(NodeActor).options(**options).remote), gpus


async def end_actor(actor: Actor | None) -> None:
    """Kill the actor. On a frozen node, this takes effect when the node resumes."""
    if actor is not None:
        with contextlib.suppress(RayError):
            await asyncio.to_thread(ray.kill, actor)


async def _free_gpus(member: Member, wanted: int) -> int:
    """Count the node's free GPUs, waiting a little in case this service's previous actor is about to release them."""
    free = 0
    for _ in range(_RELEASE_POLLS if wanted else 0):
        free = int((await asyncio.to_thread(available_resources_per_node)).get(member.id, {}).get("GPU", 0))
        if free >= wanted:
            break
        await asyncio.sleep(_POLL_S)
    return min(free, wanted)


def _name(node: Mapping[str, Any]) -> str:
    """Without `--node-name`, Ray names a node by its address, which changes more often than its host name."""
    return str(node["NodeManagerHostname" if node["NodeName"] == node["NodeManagerAddress"] else "NodeName"])


def _version() -> str:
    return gpujobs.__version__
