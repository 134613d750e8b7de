"""The sending of jobs and the fetching of arrays, which the client's methods, remote arrays and kernels all use."""

import abc
import contextlib
import json
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gpujobs._client.evaluator import Evaluator, Outcome
from gpujobs._client.files import with_files
from gpujobs._client.graph import LazyStep, LazyValue
from gpujobs._client.jobs import Fields, Uploads, job_request, map_tensors
from gpujobs._client.results import Result, read_npy_files, read_result
from gpujobs._client.scratch import SCRATCH_PREFIX, Scratch, StoredArray
from gpujobs._client.session import Session, path, unexpected, with_query
from gpujobs._client.stages import Source, Stage, as_tensor
from gpujobs._client.tensors import as_file, type_of
from gpujobs._client.transports.base import Request, Response
from gpujobs.core.dtypes import NUMPY, STRING, Array
from gpujobs.core.errors import ArrayNotFound, Conflict, Error, NotAcceptable, NotFound
from gpujobs.core.graph import TensorType
from gpujobs.core.ops import OPS
from gpujobs.core.strings import read_strings
from gpujobs.core.wire.answer import Media, output_types

ACCEPT_MULTIPART = {"Accept": Media.MULTIPART.value}
_ACCEPT_NPY = {"Accept": Media.NPY.value}
_ACCEPT_RAW = {"Accept": Media.RAW.value}
_BFLOAT16 = ("bfloat16", NUMPY["bfloat16"].type)


class RemoteTensor:
    """The base class of `RemoteArray`, by which a runner recognises one in a job."""

    __slots__ = ()

    @property
    @abc.abstractmethod
    def _runner(self) -> "Runner": ...

    @property
    @abc.abstractmethod
    def _value(self) -> LazyValue: ...


class PreparedJob(NamedTuple):
    """A job that is ready to encode: each tensor in it is JSON, a stored array's id or a reference to an upload."""

    fields: dict[str, Any]
    uploads: Uploads
    sources: Sequence[Source]
    """The sources of the job's remote values. Holding them keeps their arrays stored until it has been sent."""


class Runner:
    def __init__(self, session: Session, scratch: Scratch, device: str | None) -> None:
        self.session = session
        self.scratch = scratch
        self.device = device
        self.evaluator = Evaluator(self)
        self.writing = threading.RLock()
        """It is held during a write to a remote array, since threads may write to different parts of one."""
        self._bfloat16_ops: set[str] = set()
        """The ops that have given this client a bfloat16 result, which a .npy response cannot carry."""

    def value_of(self, array: RemoteTensor) -> LazyValue:
        self.check_shares_arrays(array._runner)
        return array._value

    def check_shares_arrays(self, other: "Runner") -> None:
        if other.session.options.account != self.session.options.account:
            raise ValueError("this array belongs to another client's service or key; move it with to_device first")

    async def prepare(self, job: Fields) -> PreparedJob:
        """Replace the arrays in a job with references to them, first computing any remote ones that need it."""
        uploads = Uploads()
        sources: list[Source] = []
        pending: list[LazyValue] = []

        def refer(tensor: object) -> object:
            if isinstance(tensor, RemoteTensor):
                tensor = self.value_of(tensor)
            if type(tensor) is not LazyValue:
                return uploads.refer(tensor)
            source = tensor.source
            if isinstance(source, LazyStep):
                pending.append(tensor)
                return tensor
            sources.append(source)
            return uploads.refer(as_tensor(tensor.type, source))

        fields = map_tensors(with_files(job), refer)
        if pending:
            await self.evaluator.compute(pending, stored=set(pending))
            fields = map_tensors(fields, refer)
        if fields.get("device") is None:
            fields.pop("device", None)
            if self.device:
                fields["device"] = self.device
        return PreparedJob(fields, uploads, sources)

    async def send(
        self, job: PreparedJob, headers: Mapping[str, str], on_sent: Callable[[], None] | None = None
    ) -> Response:
        fields = job.fields
        named = [source for source in job.sources if isinstance(source, StoredArray) and source.version]
        for source in named:
            versions = fields.get("versions") or {}
            if versions.get(source.id, source.version) != source.version:
                raise _changed(source)
            fields = fields | {"versions": {**versions, source.id: source.version}}
        request = job_request(fields, job.uploads, headers)
        try:
            return await self.session.call(request._replace(on_sent=on_sent) if on_sent else request)
        except (ArrayNotFound, NotFound) as error:
            raise _explained(error) from None
        except Conflict as error:
            if named and error.field == "versions":
                error.add_note("ask for it again with remote()")
            raise

    async def run(self, job: Fields) -> Result:
        """Run a job, and return its record and outputs."""
        return read_result(await self.send(await self.prepare(job), ACCEPT_MULTIPART))

    async def run_op(self, op: str, job: PreparedJob) -> Sequence[Array]:
        """Run a job of one op, and return only its outputs, which saves writing and reading the record."""
        may_give_bfloat16 = job.uploads.has_raw or op in self._bfloat16_ops or job.fields.get("dtype") in _BFLOAT16
        if op in OPS and not may_give_bfloat16:
            try:
                return read_npy_files(await self.send(job, _ACCEPT_NPY))
            except NotAcceptable:  # The service refuses this before the job runs.
                self._bfloat16_ops.add(op)
        return read_result(await self.send(job, ACCEPT_MULTIPART)).outputs

    async def run_stage(self, stage: Stage, on_sent: Callable[[], None] | None = None) -> Outcome:
        places = {name: self.scratch.new() for name in stage.kept}
        uploads = Uploads()  # A stage has tensors only under `tensors`, which saves looking through its steps.
        tensors = {name: uploads.refer(tensor) for name, tensor in stage.job["tensors"].items()}
        fields = stage.job | {"tensors": tensors} | keep_as_scratch(places)
        job = PreparedJob(fields | {"device": self.device} if self.device else fields, uploads, stage.sources)
        if stage.outputs and all(value.type.dtype != "bfloat16" for value in stage.outputs):
            return read_npy_files(await self.send(job, _ACCEPT_NPY, on_sent)), places
        return read_result(await self.send(job, ACCEPT_MULTIPART, on_sent)).outputs, places

    async def upload_scratch(self, array: Array) -> StoredArray:
        stored = self.scratch.new()
        await self.upload("PUT", f"/arrays/{stored.id}", array, durable=False, device=self.device)
        return stored

    async def upload(self, method: str, route: str, array: Array, **query: object) -> Any:
        """Send an array as a request's body, and return the JSON response."""
        target = with_query(route, **query, dtype=array.dtype.name, shape=json.dumps(array.shape))
        headers = {"Content-Type": Media.RAW.value}
        return await self.session.json(Request(method, target, headers, as_file(array)))

    async def stored_type(self, array_id: str) -> TensorType:
        return output_types([await self.session.get(path("/arrays/{}", array_id))])[0]

    async def read_array(self, array_id: str) -> Array:
        return await self.download(path("/arrays/{}/data", array_id), lambda: self.stored_type(array_id))

    async def download(self, route: str, find_type: Callable[[], Awaitable[TensorType]]) -> Array:
        """Download an array as .npy. If .npy lacks its dtype, download bare bytes, and call `find_type` for that."""
        with contextlib.suppress(NotAcceptable):
            response = await self.session.call(Request("GET", route, _ACCEPT_NPY))
            arrays = read_npy_files(response)
            if len(arrays) != 1:
                raise unexpected(response)
            return arrays[0]
        tensor = await find_type()
        body = (await self.session.call(Request("GET", route, _ACCEPT_RAW))).body
        if len(body) != tensor.nbytes:
            raise Conflict("the array changed while it was being read")
        return read_strings(tensor, body) if tensor.dtype == STRING else tensor.array_at(body, 0)

    async def read_stored(self, source: StoredArray, tensor: TensorType) -> Array:
        try:
            array = await self.read_array(source.id)
        except (ArrayNotFound, NotFound) as error:
            raise _explained(error) from None
        # No version comes back, so one that holds after the download held during it.
        if source.version and (await self.session.get(path("/arrays/{}", source.id)))["version"] != source.version:
            raise _changed(source)
        if type_of(array) != tensor:
            raise Conflict(f"the array {source.id!r} has changed its shape; ask for it again with remote()")
        return array


def keep_as_scratch(places: Mapping[str, StoredArray]) -> dict[str, Any]:
    """Return the fields that make a job keep these results as scratch arrays, whatever the service's default is."""
    return {"keep": {name: stored.id for name, stored in places.items()}, "durable": False} if places else {}


def _changed(source: StoredArray) -> Conflict:
    return Conflict(f"the array {source.id!r} has been changed since remote() gave it; ask for it again")


def _explained(error: Error) -> Error:
    """Replace an error about a scratch id, which the caller has never seen, with one that says what happened."""
    if f"'{SCRATCH_PREFIX}" not in error.reason:
        return error
    return ArrayNotFound("a remote array is gone: the service has restarted, or it was unused for too long")
