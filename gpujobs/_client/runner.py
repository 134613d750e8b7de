"""Jobs and arrays, sent and fetched: what the client's methods, remote arrays and kernels all stand on."""

import contextlib
import json
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from gpujobs._client.graph import LazyValue, PlannedJob, StepOutput, as_tensor, next_stage
from gpujobs._client.jobs import Fields, Result, job_call, map_tensors, read_result, tensors_in
from gpujobs._client.scratch import SCRATCH_PREFIX, Scratch, ScratchArray
from gpujobs._client.session import Answer, ApiCall, Session, path
from gpujobs._client.tensors import as_file, type_of
from gpujobs.core.dtypes import Array
from gpujobs.core.errors import ArrayNotFound, Conflict, NotAcceptable, NotFound
from gpujobs.core.graph import TensorType
from gpujobs.core.wire.answer import Media, output_types
from gpujobs.core.wire.npy import read_npy

_WORTH_HOLDING_BYTES = 64 * 1024


class Runner:
    def __init__(self, session: Session, scratch: Scratch, device: str | None) -> None:
        self.session = session
        self.scratch = scratch
        self.device = device
        self._named: weakref.WeakValueDictionary[str, ScratchArray] = weakref.WeakValueDictionary()

    def refer(self, array_id: str) -> ScratchArray:
        return self._named.setdefault(array_id, ScratchArray(array_id))

    def outdate(self, array_id: str) -> None:
        """Remote arrays that were to be computed from its old value fail, rather than use the new one."""
        if stored := self._named.pop(array_id, None):
            stored.is_outdated = True

    async def send(self, job: Fields, headers: Mapping[str, str] = {}) -> Answer:
        """A job whose tensors can be local arrays, or values, which are computed first."""
        await self._compute([each for each in tensors_in(job) if isinstance(each, LazyValue)], are_kept=True)
        job = map_tensors(job, lambda each: as_tensor(each.type, each.source) if isinstance(each, LazyValue) else each)
        if job.get("device") is None and self.device:
            job["device"] = self.device
        with _explaining_loss():
            answer = await self.session.call(job_call(job, headers))
        keep = job.get("keep") or {}
        for array_id in keep.values() if isinstance(keep, Mapping) else [keep]:
            self.outdate(array_id)
        return answer

    async def run(self, job: Fields) -> Result:
        return read_result(await self.send(job))

    async def fetch(self, values: Sequence[LazyValue]) -> list[Array]:
        fetched = await self._compute(values, are_kept=False)
        for value, array in fetched.items():
            value.was_fetched = True
            if array.nbytes <= _WORTH_HOLDING_BYTES:
                value.source = array.copy()
        return [fetched[each] if each in fetched else await self._fetch_computed(each) for each in values]

    async def put(self, call: ApiCall, array: Array) -> Any:
        """With the array as its body."""
        query = {**call.query, "dtype": array.dtype.name, "shape": json.dumps(array.shape)}
        headers = {"Content-Type": Media.RAW}
        return await self.session.json(call._replace(query=query, headers=headers, body=as_file(array)))

    async def stored_type(self, array_id: str) -> TensorType:
        return output_types([await self.session.get(path("/arrays/{}", array_id))])[0]

    async def read_array(self, array_id: str) -> Array:
        return await self.read(path("/arrays/{}/data", array_id), lambda: self.stored_type(array_id))

    async def read(self, route: str, find_type: Callable[[], Awaitable[TensorType]]) -> Array:
        """As .npy; or, where that lacks the dtype, as bare bytes, whose type takes another request."""
        with contextlib.suppress(NotAcceptable):
            body = (await self.session.call(ApiCall("GET", route, headers={"Accept": Media.NPY}))).body
            file = read_npy(body, 0, len(body))
            return TensorType(file.dtype, file.shape).array_at(body, file.start)
        tensor = await find_type()
        body = (await self.session.call(ApiCall("GET", route, headers={"Accept": Media.RAW}))).body
        if len(body) != tensor.nbytes:
            raise Conflict("the array changed while it was being read")
        return tensor.array_at(body, 0)

    async def _compute(self, values: Sequence[LazyValue], *, are_kept: bool) -> dict[LazyValue, Array]:
        while stage := next_stage(values, are_kept=are_kept):
            if fetched := await self._run_stage(stage):
                return fetched
        return {}

    async def _run_stage(self, stage: PlannedJob) -> dict[LazyValue, Array]:
        places = {name: self.scratch.new() for name in stage.kept}
        result = await self.run({**stage.job, "keep": {name: stored.id for name, stored in places.items()}})
        for name, value in stage.kept.items():
            value.source = places[name]
        return dict(zip(stage.outputs, result, strict=True))

    async def _fetch_computed(self, value: LazyValue) -> Array:
        source = value.source
        assert not isinstance(source, StepOutput)
        if not isinstance(source, ScratchArray):
            return source.copy()
        with _explaining_loss():
            array = await self.read_array(source.id)
        if type_of(array) != value.type:
            raise Conflict(f"the array {source.id!r} has changed its shape or dtype; ask for it again with remote()")
        return array


@contextlib.contextmanager
def _explaining_loss() -> Iterator[None]:
    try:
        yield
    except (ArrayNotFound, NotFound) as error:
        if f"'{SCRATCH_PREFIX}" not in error.reason:
            raise
        raise ArrayNotFound(
            "a remote array is gone: the service has restarted, or it was unused for too long"
        ) from None
