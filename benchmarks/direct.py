"""Running jobs through the service's own checker and engines, in this process and with no HTTP."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from gpujobs.core.check.job import check_job
from gpujobs.core.check.plan import Resolved
from gpujobs.core.dtypes import Array
from gpujobs.core.graph import Graph, pack
from gpujobs.core.limits import Limits
from gpujobs.core.wire.request import FilePart, Submission
from gpujobs.core.wire.template import make_template
from gpujobs_workers import backends
from gpujobs_workers.ipc.messages import Run
from gpujobs_workers.runtime.engine import Engine


class CheckedJob(NamedTuple):
    """A checked job, with the bytes that its inputs lie in."""

    graph: Graph
    body: memoryview
    literals: memoryview


def open_engine(selector: str) -> Engine:
    """Open the first device that fits a selector such as `cuda` or `opencl:gpu`."""
    backend, _, kind = selector.partition(":")
    found = backends.discover(backend)
    for device in found.devices:
        if kind in ("", device.type):
            return backends.open_engine(device)
    raise LookupError(f"this machine has no device {selector}: {found.unavailable}")


def prepare(job: Mapping[str, Any], parts: Mapping[str, Array]) -> CheckedJob:
    """Check a job whose tensors name these arrays as their parts. The parts are raw bytes in C order."""
    body = bytearray()
    files = []
    for name, array in parts.items():
        body += bytes(-len(body) % 64)
        files.append(FilePart(name, len(body), len(body) + array.nbytes))
        body += array.tobytes()
    submission = Submission(make_template(json.loads(json.dumps(job)), Limits()), tuple(files), memoryview(body))
    checked = check_job(submission, Limits(), Resolved(), {})
    assert checked.plan is not None
    return CheckedJob(
        msgspec.msgpack.decode(checked.plan.graph, type=Graph), memoryview(body), memoryview(checked.literals)
    )


def execute(engine: Engine, job: CheckedJob, block: memoryview | None = None) -> list[Array]:
    """Run a checked job and return its outputs, which are written into `block` if one is given."""
    types = [job.graph.types[value] for value in job.graph.outputs]
    starts, nbytes = pack(types)
    block = memoryview(bytearray(nbytes)) if block is None else block
    engine.run(Run(msgspec.msgpack.encode(job.graph), [], []), [job.body, job.literals], block)
    return [tensor.array_at(block, start) for tensor, start in zip(types, starts, strict=True)]


def run(engine: Engine, job: Mapping[str, Any], parts: Mapping[str, Array]) -> list[Array]:
    return execute(engine, prepare(job, parts))
