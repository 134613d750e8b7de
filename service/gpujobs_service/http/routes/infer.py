"""`POST /v2/models/{id}/infer`, which is a job of one `onnx` step. Like `POST /jobs`, it is plain ASGI."""

import re

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gpujobs.core.errors import Error, InvalidJob, MalformedRequest, NotFound, brief, suggest
from gpujobs.core.graph import TensorType, pack
from gpujobs.core.inference import InferenceCall, InferenceResult
from gpujobs.core.models import Model
from gpujobs.core.wire.answer import Chunk, Media, list_values
from gpujobs.core.wire.inference import VERSION, write_inference
from gpujobs_service.http.body import content_encoding, receive_body, send_chunks
from gpujobs_service.http.compression import decompress
from gpujobs_service.http.errors import problem_response
from gpujobs_service.http.keys import owner_of
from gpujobs_service.http.protocol import Exchange
from gpujobs_service.http.responses import render, rendering_bytes
from gpujobs_service.jobs.attend import Attendant
from gpujobs_service.jobs.checker import Composed
from gpujobs_service.jobs.job import Ticket
from gpujobs_service.jobs.runner import Finished, Job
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


class InferRoute:
    def __init__(self, service: Service, attendant: Attendant) -> None:
        self._service = service
        self._attendant = attendant

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, exchange, ticket = self._service, Exchange.of(scope), Ticket(owner_of(scope))
        found = PATH.match(scope["path"])
        assert found
        with ResourceScope(service.pool, ticket.owner) as resources:
            try:
                body, json_bytes = await self._receive(scope, receive, resources)
                model = find_version(service, ticket.owner, *found.groups())
                models = {found[1]: service.models.hold(found[1], resources)}
                asked, literals = await service.checker.check_inference(found[1], body, json_bytes, resources)
                wanted = _choose(asked, model)
                ticket.label = asked.id
                job = Job(service, ticket, Composed(asked.inference, body, literals), resources, models=models)
                finished = await self._attendant.run(job, Media.MULTIPART, exchange)
                chunks = await self._write(asked, wanted, finished, resources)
            except ClientDisconnect:
                exchange.abandon()
                return
            except Error as error:
                await problem_response(error)(scope, receive, send)
                return
            headers = {b"content-type": Media.JSON, b"gpujobs-job": ticket.id, b"gpujobs-device": ticket.device or ""}
            if len(chunks) > 1:
                headers |= {b"content-type": Media.RAW, _JSON_LENGTH: str(len(chunks[0]))}
            await send_chunks(exchange, send, headers, chunks)

    async def _receive(self, scope: Scope, receive: Receive, resources: ResourceScope) -> tuple[Block, int]:
        """The body, and how much of it is JSON. Clients state no Content-Type, or any."""
        settings, stated = self._service.settings, dict(scope["headers"]).get(_JSON_LENGTH)

        def check_size(nbytes: int) -> None:
            settings.check("max_body_bytes", nbytes, "bytes in the body")
            if stated is None:
                settings.check("max_json_bytes", nbytes, "bytes of JSON", advice="send large tensors in binary")

        body = await receive_body(scope, receive, settings, resources, check_size)
        body = await decompress(body, content_encoding(scope), check_size, resources)
        if stated is None:
            return body, len(body)
        if not re.fullmatch(rb"\s*\d{1,18}\s*", stated) or not 0 < int(stated) <= len(body):
            what = f"Inference-Header-Content-Length is {brief(stated.decode('latin-1'))}"
            raise MalformedRequest(f"{what}, but has to be the size of the JSON that begins these {len(body):,} bytes")
        return body, int(stated)

    async def _write(
        self, asked: InferenceCall, wanted: dict[str, bool], finished: Finished, resources: ResourceScope
    ) -> list[Chunk]:
        plan, view = finished.plan, view_of(finished.outputs)
        laid = dict(
            zip(plan.output_names, zip(plan.output_types, pack(plan.output_types)[0], strict=True), strict=True)
        )
        answer = InferenceResult(
            asked.inference.model, asked.id, [(name, *laid[name], wish) for name, wish in wanted.items()]
        )
        listed = [
            TensorType(tensor.dtype, (tensor.size,)) for _, tensor, _, is_binary in answer.outputs if not is_binary
        ]
        advice = "ask for them with the parameter binary_data_output"
        self._service.settings.check("max_list_values", list_values(listed), "values to write as JSON", advice=advice)
        head: Chunk
        if nbytes := rendering_bytes(listed, Media.JSON, "list"):
            await resources.account.admit(nbytes)
            head = await render(self._service.converters, RenderInference(answer), finished.outputs, resources)
        else:
            head = write_inference(answer, view)
        return [head, *[view[start : start + each.nbytes] for _, each, start, is_binary in answer.outputs if is_binary]]


def _choose(asked: InferenceCall, model: Model) -> dict[str, bool]:
    names = [port.name for port in model.interface.outputs]
    for name in asked.outputs.keys() - set(names):
        raise InvalidJob(f"the model has no output {brief(name)}; {suggest(name, names)}", field="outputs")
    return asked.outputs or dict.fromkeys(names, asked.is_binary)
