"""The `gpujobs run` command, which runs an op, a model or a whole job."""

import json
import re
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from gpujobs import Client
from gpujobs.cli.command import Options, Parser, report
from gpujobs.cli.exits import BadFile, Usage
from gpujobs.cli.files import check_writable, exists, read_bytes, read_tensor
from gpujobs.cli.results import add_output_option, deliver
from gpujobs.core.schema import JobFields, JobSchema, OnnxSchema
from gpujobs.core.wire.request import read_fields

_NAMED = re.compile(r"([A-Za-z_][\w.:/-]*)=(.*)", re.DOTALL)
_EXAMPLES = """examples:
  gpujobs run matmul a.npy b.npy -o c.npy
  gpujobs run top_k @scores k=10 -o best.npy -o where.npy
  gpujobs run zeros shape=2,3 dtype=float32 keep=blank
  gpujobs run onnx model=classifier pixels=pixels.npy
  gpujobs run job.json x=x.npy --async"""


def configure(parser: Parser) -> None:
    parser.description, parser.epilog = "Run an op, a model or a whole job.", _EXAMPLES
    parser.add_argument("op", metavar="OP", help="an op, onnx for a model, or a job: FILE.json, or - to read it")
    text = "a .npy file, a JSON number or list, or @ID of a stored array; or NAME=VALUE, for a field or a named tensor"
    parser.add_argument("words", metavar="INPUT", nargs="*", default=[], help=text)
    add_output_option(parser)
    parser.add_argument("--async", dest="is_async", action="store_true", help="print the job's id, and do not wait")
    parser.set_defaults(handler=_run)


def _run(client: Client, options: Options) -> None:
    if options.is_async and options.output:
        raise Usage("--async does not wait for results; give -o to gpujobs jobs wait")
    check_writable(options.output)
    job = _job(options.op, options.words) | ({"device": options.device} if options.device else {})
    if options.is_async:
        record = client.submit(job)
        report(options, record, record["id"])
    else:
        deliver(options, client.job(job), options.output)


def _job(op: str, words: list[str]) -> dict[str, Any]:
    """Build a job from an op's name or a job's file, and the inputs and fields that follow it."""
    is_file = op == "-" or Path(op).name != op or op.lower().endswith(".json")
    job: dict[str, Any] = _read_job(op) if is_file else {"op": op}
    inputs = []
    fields = []
    tensors: dict[str, Any] = {}
    for word in words:
        named = _NAMED.fullmatch(word)
        if exists(word) or not named:
            inputs.append(read_tensor(word))
        elif _is_tensor(job, named[1], named[2]):
            tensors[named[1]] = read_tensor(named[2])
        else:
            fields.append((named[1], named[2]))
    job |= read_fields(urlencode(fields))
    if inputs and ("steps" in job or "inputs" in job):
        raise Usage("this job says what its inputs are, so each tensor needs its name, as in x=x.npy")
    if op == "onnx" and tensors:
        if inputs:
            raise Usage("give all of a model's inputs by name, or all in order")
        return job | {"inputs": tensors}
    if is_file and tensors and isinstance(job.setdefault("tensors", {}), dict):
        tensors = {"tensors": job["tensors"] | tensors}
    return job | tensors | ({"inputs": inputs} if inputs else {})


def _is_tensor(job: dict[str, Any], name: str, value: str) -> bool:
    """Whether `NAME=VALUE` gives a tensor, rather than a field of the job."""
    if name in JobFields.model_fields:
        return False
    if "steps" in job:
        return name not in JobSchema.model_fields
    if job.get("op") == "onnx":
        return name not in OnnxSchema.model_fields
    return value.startswith("@") or value.lower().endswith(".npy")


def _read_job(name: str) -> dict[str, Any]:
    try:
        job = json.loads(sys.stdin.buffer.read() if name == "-" else read_bytes(Path(name)))
    except (ValueError, RecursionError) as error:
        raise BadFile(f"cannot read {name}: it is not JSON: {error}") from None
    if not isinstance(job, dict | list):
        raise BadFile(f"cannot read {name}: a job is a JSON object, or a list of steps")
    return job if isinstance(job, dict) else {"steps": job}
