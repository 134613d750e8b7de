"""`POST /v2/models/{id}/infer`, which is a job of one `onnx` step."""

import re

from starlette.types import Receive, Scope

from gpujobs.core.errors import InvalidJob, MalformedRequest, NotFound, brief, suggest
from gpujobs.core.graph import TensorType, pack
from gpujobs.core.inference import InferenceCall, InferenceResult
from gpujobs.core.models import Model
from gpujobs.core.options import JobOptions
from gpujobs.core.wire.answer import Chunk, Media, list_values, rendering_bytes
from gpujobs.core.wire.inference import VERSION, write_inference
from gpujobs_service.http.body import receive_body
from gpujobs_service.http.exchange import Exchange
from gpujobs_service.http.responses import job_fields, render
from gpujobs_service.http.routes.job_route import JobRoute
from gpujobs_service.jobs.job import Job
from gpujobs_service.jobs.planner import compose
from gpujobs_service.service import Service
from gpujobs_workers.ipc.messages import RenderInference
from gpujobs_workers.memory.buffers import Block, ResourceScope, view_of

PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer\Z")
_JSON_LENGTH = b"inference-header-content-length"


def find_version(service: Service, owner: str, model_id: str, version: str | None) -> Model:
    model = service.models.find((owner, model_id))
    if version not in (None, VERSION):
        raise NotFound(f"the model has no version {brief(version)}; its only one is {VERSION}")
    return model


class InferRoute(JobRoute):
    async def _receive(self, scope: Scope, receive: Receive, resources: ResourceScope) -> Block:
        """Clients state no Content-Type, or any."""
        settings = self._service.settings

        def check_size(nbytes: int) -> None:
            if _JSON_LENGTH not in Exchange.of(scope).headers:
                settings.check("max_json_bytes", nbytes, "bytes of JSON", advice="send large tensors in binary")

        return await receive_body(scope, receive, settings, resources, check_size)

    async def _answer(self, exchange: Exchange, body: Block, resources: ResourceScope) -> None:
        service, found = self._service, PATH.match(exchange.path)
        assert found
        model_id, version = found.groups()
        json_bytes = _json_bytes(exchange, body)
        model = find_version(service, exchange.owner, model_id, version)
        stored = service.models.hold(model_id, resources)
        asked, literals = await service.checker.check_inference(model_id, body, json_bytes, resources)
        wanted = _choose(asked, model)
        job = Job(exchange.owner)
        options = JobOptions(service.settings.timeout(asked.timeout_s), label=asked.id)
        work = compose(job, asked.inference, options, body, resources)
        work.literals = literals
        work.models = {model_id: stored}
        exchange.on_hang_up(job.cancel)
        outputs, _ = await self._runner.run(job, Media.MULTIPART)
        chunks = await self._write(asked, wanted, job, outputs, resources)
        fields = job_fields(Media.RAW if len(chunks) > 1 else Media.JSON, job.id, job.device)
        if len(chunks) > 1:
            fields += f"{_JSON_LENGTH.decode()}: {len(chunks[0])}\r\n"
        await exchange.respond(200, fields, chunks)

    async def _write(
        self, asked: InferenceCall, wanted: dict[str, bool], job: Job, outputs: Block, resources: ResourceScope
    ) -> list[Chunk]:
        view = view_of(outputs)
        places = dict(zip(job.output_names, zip(job.output_types, pack(job.output_types)[0], strict=True), strict=True))
        chosen = [(name, *places[name], is_binary) for name, is_binary in wanted.items()]
        answer = InferenceResult(asked.inference.model, asked.id, chosen)
        listed = [TensorType(tensor.dtype, (tensor.size,)) for _, tensor, _, is_binary in chosen if not is_binary]
        advice = "ask for them with the parameter binary_data_output"
        self._service.settings.check("max_list_values", list_values(listed), "values to write as JSON", advice=advice)
        head: Chunk
        if nbytes := rendering_bytes(listed, Media.JSON, "list"):
            await resources.account.admit(nbytes)
            head = await render(self._service.converters, RenderInference(answer), outputs, resources)
        else:
            head = write_inference(answer, view)
        return [head, *[view[start : start + each.nbytes] for _, each, start, is_binary in answer.outputs if is_binary]]


def _json_bytes(exchange: Exchange, body: Block) -> int:
    """How much of the body is JSON."""
    if (stated := exchange.headers.get(_JSON_LENGTH)) is None:
        return len(body)
    if not re.fullmatch(rb"\s*\d{1,18}\s*", stated) or not 0 < int(stated) <= len(body):
        what = f"Inference-Header-Content-Length is {brief(stated.decode('latin-1'))}"
        raise MalformedRequest(f"{what}, but has to be the size of the JSON that begins these {len(body):,} bytes")
    return int(stated)


def _choose(asked: InferenceCall, model: Model) -> dict[str, bool]:
    names = [port.name for port in model.interface.outputs]
    for name in asked.outputs.keys() - set(names):
        raise InvalidJob(f"the model has no output {brief(name)}; {suggest(name, names)}", field="outputs")
    return asked.outputs or dict.fromkeys(names, asked.is_binary)
