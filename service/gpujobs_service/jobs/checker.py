"""Where a request is checked: from memory, on the event loop, or in a converter."""

import asyncio
import functools
from typing import Any, NamedTuple

from gpujobs.core.check.array import check_array, is_json
from gpujobs.core.check.inference import check_inference
from gpujobs.core.check.job import check_job
from gpujobs.core.check.plan import JobSpec, Plan, ProgramRequest, Resolved
from gpujobs.core.check.programs import check_program
from gpujobs.core.dtypes import Array
from gpujobs.core.graph import TensorType
from gpujobs.core.inference import Inference, InferenceCall
from gpujobs.core.limits import Limits
from gpujobs.core.wire.request import Submission, body_format, is_npy, read_submission
from gpujobs_service.http.body import RequestBody
from gpujobs_service.jobs.plan_cache import LookUp, Memo, split
from gpujobs_workers.ipc import messages
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory.buffers import Block, ResourceScope, view_of
from gpujobs_workers.scheduling.converters import Converters


class Composed(NamedTuple):
    """A job that the service has written itself, and the blocks that its tensors are in."""

    inference: Inference
    body: Block
    literals: Block


class Checker:
    def __init__(self, limits: Limits, converters: Converters) -> None:
        self._limits = limits
        self._limit_values: dict[str, Any] = limits.model_dump(include=set(Limits.model_fields))
        self._converters = converters
        self._memo = Memo()
        self._check_composed = functools.lru_cache(1024)(functools.partial(_check_composed, limits))

    async def check(
        self, request: RequestBody | Composed, resolved: Resolved, look_up: LookUp, resources: ResourceScope
    ) -> tuple[JobSpec, Plan | None, Block]:
        """The last is the literals."""
        if isinstance(request, Composed):
            return *self._check_composed(request.inference, resolved), request.literals
        content_type, query, body = request
        # Of .npy files only the headers are read, so their size does not matter.
        if len(body) > INLINE_BYTES and not is_npy(body_format(content_type), view_of(body)):
            stored = None
            while True:
                call = messages.Check(content_type, query, self._limit_values, resolved, stored)
                result, literals = await self._converters.convert(call, body, messages.CheckedJob, resources.owner)
                if result.spec:
                    resources.account.charge(len(literals))
                    return result.spec, result.plan, resources.adopt(literals)
                stored = look_up(result.array_ids)

        pieces = split(request, self._limits, resolved)
        if not (checked := pieces and self._memo.recall(pieces, look_up)):
            submission = read_submission(content_type, query, view_of(body), self._limits)
            stored = look_up(submission.array_ids)
            checked = check_job(submission, self._limits, resolved, stored)
            if pieces:
                self._memo.remember(pieces, submission.array_ids, stored, checked)
        return checked.spec, checked.plan, checked.literals

    async def check_inference(
        self, model: str, body: Block, json_bytes: int, resources: ResourceScope
    ) -> tuple[InferenceCall, Block]:
        """The second is the literals."""
        if json_bytes <= INLINE_BYTES:
            return check_inference(model, view_of(body), json_bytes, self._limits)
        call = messages.CheckInference(model, json_bytes, self._limit_values)
        result, literals = await self._converters.convert(call, body, messages.CheckedInference, resources.owner)
        resources.account.charge(len(literals))
        return result.asked, resources.adopt(literals)

    async def check_program(self, upload: RequestBody, owner: str) -> ProgramRequest:
        content_type, query, body = upload
        if len(body) <= INLINE_BYTES:
            return check_program(content_type, query, view_of(body), self._limits)
        request = messages.CheckProgram(content_type, query, self._limit_values)
        return (await self._converters.convert(request, body, messages.CheckedProgram, owner))[0].posted

    async def check_array(
        self, upload: RequestBody, extending: TensorType | None, resources: ResourceScope
    ) -> tuple[TensorType, Array]:
        """The values are a view of the request, in whatever order and byte order they came."""
        content_type, query, body = upload
        literals: Block
        if len(body) > INLINE_BYTES and is_json(content_type, query, view_of(body), is_extending=extending is not None):
            request = messages.CheckArray(content_type, query, self._limit_values, extending)
            result, literals = await self._converters.convert(request, body, messages.CheckedArray, resources.owner)
            tensor, sent, source = result.stored, result.sent, result.source
            resources.account.charge(len(resources.adopt(literals)))
        else:
            tensor, sent, source, literals = check_array(content_type, query, view_of(body), self._limits, extending)
        block = view_of((body, literals)[source.block])
        if source.big_endian or sent != tensor:  # Either may take a copy.
            return tensor, await asyncio.to_thread(lambda: source.array(block, sent).reshape(tensor.shape))
        return tensor, source.array(block, sent)


def _check_composed(limits: Limits, inference: Inference, resolved: Resolved) -> tuple[JobSpec, Plan | None]:
    return check_job(Submission(inference.as_job(), [], memoryview(b""), frozenset()), limits, resolved, {})[:2]
