"""Everything that a client can ask of the service."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

from numpy.typing import ArrayLike

from gpujobs._client.graph import LazyValue
from gpujobs._client.jobs import Fields, Result, json_call, read_result, tensors_in
from gpujobs._client.kernel import Kernel, Source, build_kernel, post_program, program_fields
from gpujobs._client.operation import operation
from gpujobs._client.remote import RemoteArray, apply_on, as_local, value_of, with_values
from gpujobs._client.runner import Runner
from gpujobs._client.session import ApiCall, Session, as_error, path
from gpujobs._client.tensors import as_torch, is_torch, type_of
from gpujobs.core.dtypes import Array
from gpujobs.core.errors import NotFound
from gpujobs.core.graph import TensorType
from gpujobs.core.records import (
    Appended,
    ArrayRecord,
    DeviceList,
    DeviceRecord,
    JobRecord,
    KernelRecord,
    ModelRecord,
    OpRecord,
    ProgramRecord,
    ProgramSummary,
    Status,
)
from gpujobs.core.wire.answer import Media, output_types

_POLL_S = 30  # Less than proxies commonly let a request be silent.
_PAGE = 1000
_HEALTH_S = 90  # A worker may have to start first.


class Methods:
    _session: Session
    _runner: Runner

    # Jobs

    @operation
    async def run(self, op: str, /, *inputs: Any, **fields: Any) -> Any:
        """One op: its result, or a tuple of them. `fields` are its parameters, and a job's, such as `device`."""
        results = await self._like_inputs({"op": op, "inputs": inputs, **fields})
        return next(iter(results.values())) if len(results) == 1 else tuple(results.values())

    @operation
    async def job(self, steps: Fields | Sequence[Fields], /, **fields: Any) -> Result:
        """Any job, or its list of steps. Local and remote arrays can stand wherever tensors do."""
        return await self._runner.run(self._whole(steps, fields))

    @operation
    async def submit(
        self, steps: Fields | Sequence[Fields], /, *, idempotency_key: str | None = None, **fields: Any
    ) -> JobRecord:
        """As `job`, but it only waits until the job is safely on disk."""
        headers = {"Prefer": "respond-async"} | ({"Idempotency-Key": quote(idempotency_key)} if idempotency_key else {})
        return cast(JobRecord, (await self._runner.send(self._whole(steps, fields), headers)).json())

    @operation
    async def result(self, job_id: str) -> Result:
        """Wait for a submitted job, and raise its error if it has one."""
        call = ApiCall("GET", path("/jobs/{}", job_id), {"wait": _POLL_S}, {"Accept": Media.MULTIPART})
        while not (answer := await self._session.call(call)).content_type.startswith(Media.MULTIPART):
            if (record := answer.json())["error"]:
                raise as_error(record["error"])
            if record["status"] == "succeeded":
                raise NotFound("the job's outputs went to its caller; only those of submitted jobs are kept")
        return read_result(answer)

    @operation
    async def output(self, job_id: str, name: str) -> Array:
        """One output of a submitted job that has succeeded."""

        async def find_type() -> TensorType:
            outputs = (await self._record(job_id, 0))["outputs"]
            return output_types([each for each in outputs if each["name"] == name])[0]

        return await self._runner.read(path("/jobs/{}/outputs/{}", job_id, name), find_type)

    @operation
    async def get_job(self, job_id: str, *, wait_s: float = 0) -> JobRecord:
        return await self._record(job_id, wait_s)

    @operation
    async def jobs(self, *, status: Status | None = None, limit: int = 100) -> list[JobRecord]:
        """Newest first."""
        found: list[JobRecord] = []
        cursor: str | None = ""
        while cursor is not None and (left := min(limit - len(found), _PAGE)) > 0:
            page = await self._session.get("/jobs", status=status, limit=left, cursor=cursor)
            found, cursor = found + page["jobs"], page["next"]
        return found

    @operation
    async def cancel_job(self, job_id: str) -> JobRecord:
        return cast(JobRecord, await self._session.json(ApiCall("POST", path("/jobs/{}/cancel", job_id))))

    @operation
    async def delete_job(self, job_id: str) -> None:
        await self._session.call(ApiCall("DELETE", path("/jobs/{}", job_id)))

    # Remote arrays

    @operation
    async def array(self, values: ArrayLike) -> RemoteArray:
        """Upload it, for as long as it is in use."""
        if isinstance(values, RemoteArray):
            return RemoteArray(self._runner, value_of(self._runner, values))
        array, stored = as_local(values), self._runner.scratch.new()
        query = {"durable": False, "device": self._runner.device}
        await self._runner.put(ApiCall("PUT", f"/arrays/{stored.id}", query), array)
        return RemoteArray(self._runner, LazyValue(type_of(array), stored))

    @operation
    async def remote(self, array_id: str) -> RemoteArray:
        """An array that is stored already, and stays so."""
        tensor = await self._runner.stored_type(array_id)
        return RemoteArray(self._runner, LazyValue(tensor, self._runner.refer(array_id)))

    def lazy(self, op: str, /, *inputs: Any, **params: Any) -> Any:
        """Any op, with remote results, for which nothing is sent yet: `lazy("random_normal", shape=(9, 9))`."""
        return apply_on(self._runner, op, inputs, params)

    @operation
    async def fetch(self, arrays: RemoteArray | Sequence[RemoteArray]) -> Any:
        """Download one, or a list of them, which are computed together."""
        listed = [arrays] if isinstance(arrays, RemoteArray) else arrays
        fetched = await self._runner.fetch([value_of(self._runner, each) for each in listed])
        return fetched[0] if isinstance(arrays, RemoteArray) else fetched

    # Stored arrays

    @operation
    async def put_array(
        self, array_id: str, values: ArrayLike, *, durable: bool = True, device: str | None = None
    ) -> ArrayRecord:
        """The values of a remote array do not leave the service."""
        route = path("/arrays/{}", array_id)
        if not isinstance(values, RemoteArray):
            call = ApiCall("PUT", route, {"durable": durable, "device": device})
            record: ArrayRecord = await self._runner.put(call, as_local(values))
            self._runner.outdate(array_id)
            return record
        job = {"op": "astype", "inputs": [value_of(self._runner, values)], "dtype": values.dtype, "device": device}
        [kept] = (await self._runner.run({**job, "keep": array_id, "durable": durable})).record["kept"]
        return cast(ArrayRecord, {field: value for field, value in kept.items() if field != "name"})

    @operation
    async def append(self, array_id: str, rows: ArrayLike) -> Appended:
        """Plain lists take the array's dtype."""
        route = path("/arrays/{}/append", array_id)
        if isinstance(rows, list | tuple):
            record: Appended = await self._session.json(json_call("POST", route, rows))
        else:
            record = await self._runner.put(ApiCall("POST", route), as_local(rows))
        self._runner.outdate(array_id)
        return record

    @operation
    async def read_array(self, array_id: str) -> Array:
        return await self._runner.read_array(array_id)

    @operation
    async def get_array(self, array_id: str) -> ArrayRecord:
        return cast(ArrayRecord, await self._session.get(path("/arrays/{}", array_id)))

    @operation
    async def arrays(self) -> list[ArrayRecord]:
        return cast(list[ArrayRecord], (await self._session.get("/arrays"))["arrays"])

    @operation
    async def set_durable(self, array_id: str, durable: bool = True) -> ArrayRecord:
        call = json_call("PATCH", path("/arrays/{}", array_id), {"durable": durable})
        return cast(ArrayRecord, await self._session.json(call))

    @operation
    async def delete_array(self, array_id: str) -> None:
        await self._session.call(ApiCall("DELETE", path("/arrays/{}", array_id)))
        self._runner.outdate(array_id)

    # Kernels and programs

    @operation
    async def kernel(
        self,
        /,
        source: Source,
        name: str | None = None,
        *,
        language: str | None = None,
        device: str | None = None,
        **fields: Any,
    ) -> Kernel:
        """Build it, from text or a `Path`. `fields` can be `options`, `defines` and `headers`."""
        program = program_fields(source, language, fields)
        return await build_kernel(self._runner, name, device or self._runner.device, program)

    @operation
    async def put_program(self, /, source: Source, *, language: str | None = None, **fields: Any) -> ProgramRecord:
        return await post_program(self._runner, program_fields(source, language, fields))

    @operation
    async def get_program(self, program_id: str) -> ProgramRecord:
        return cast(ProgramRecord, await self._session.get(path("/programs/{}", program_id)))

    @operation
    async def get_kernel(self, program_id: str, name: str) -> KernelRecord:
        return cast(KernelRecord, await self._session.get(path("/programs/{}/kernels/{}", program_id, name)))

    @operation
    async def programs(self) -> list[ProgramSummary]:
        return cast(list[ProgramSummary], (await self._session.get("/programs"))["programs"])

    @operation
    async def delete_program(self, program_id: str) -> None:
        await self._session.call(ApiCall("DELETE", path("/programs/{}", program_id)))

    # Models

    @operation
    async def put_model(self, /, model_id: str, model: bytes | str | os.PathLike[str], **query: Any) -> ModelRecord:
        """An .onnx file, or its bytes. `query` can have `max_batch`, `max_wait_ms`, `device` and `timeout_s`."""
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
        call = ApiCall("PUT", path("/models/{}", model_id), query, {"Content-Type": Media.RAW}, [content])
        return cast(ModelRecord, await self._session.json(call))

    @operation
    async def infer(self, /, model_id: str, inputs: Fields | Sequence[Any], **fields: Any) -> dict[str, Any]:
        """Its outputs by name. `inputs` go by the model's names, or in its order."""
        listed = [inputs] if hasattr(inputs, "__array__") else inputs
        return await self._like_inputs({"op": "onnx", "model": model_id, "inputs": listed, **fields})

    @operation
    async def get_model(self, model_id: str) -> ModelRecord:
        return cast(ModelRecord, await self._session.get(path("/models/{}", model_id)))

    @operation
    async def models(self) -> list[ModelRecord]:
        return cast(list[ModelRecord], (await self._session.get("/models"))["models"])

    @operation
    async def delete_model(self, model_id: str) -> None:
        await self._session.call(ApiCall("DELETE", path("/models/{}", model_id)))

    # The service

    @operation
    async def devices(self, selector: str | None = None) -> DeviceList:
        return cast(DeviceList, await self._session.get("/devices", selector=selector))

    @operation
    async def get_device(self, device_id: str) -> DeviceRecord:
        return cast(DeviceRecord, await self._session.get(path("/devices/{}", device_id)))

    @operation
    async def ops(self) -> list[OpRecord]:
        return cast(list[OpRecord], (await self._session.get("/ops"))["ops"])

    @operation
    async def check_health(self, device_id: str | None = None, *, live: bool = False) -> None:
        """Raise unless a job can run; or unless that device computes; or, with `live`, unless the service answers."""
        route = path("/devices/{}/health", device_id) if device_id else "/health/live" if live else "/health"
        (await self._session.call(ApiCall("GET", route, timeout_s=_HEALTH_S), may_retry=False)).json()

    @operation
    async def metrics(self) -> str:
        return str((await self._session.call(ApiCall("GET", "/metrics"))).body, "utf-8")

    async def _like_inputs(self, job: Fields) -> dict[str, Any]:
        """The outputs, which are PyTorch's tensors if any input is."""
        result, has_torch = await self._runner.run(with_values(self._runner, job)), any(map(is_torch, tensors_in(job)))
        pairs = zip(result.record["outputs"], result, strict=True)
        return {output["name"]: as_torch(array) if has_torch else array for output, array in pairs}

    async def _record(self, job_id: str, wait_s: float) -> JobRecord:
        return cast(JobRecord, await self._session.get(path("/jobs/{}", job_id), wait=wait_s, data=False))

    def _whole(self, steps: Fields | Sequence[Fields], fields: Fields) -> Fields:
        job = steps if isinstance(steps, Mapping) else {"steps": list(steps)}
        return with_values(self._runner, {**job, **fields})
