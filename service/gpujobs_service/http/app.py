"""The application, and the two ways into it: ASGI for any request, and a direct one for small jobs."""

import asyncio
import contextlib
import functools

from fastapi.routing import iter_route_contexts
from fastapi_offline import FastAPIOffline
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import gpujobs
from gpujobs.core.errors import Error, QueueFull, ShuttingDown
from gpujobs_service.http import openapi
from gpujobs_service.http.auth import Authenticator
from gpujobs_service.http.cors import Cors, is_preflight
from gpujobs_service.http.direct import LONGEST_BODY, BufferedRequest, DirectRequest
from gpujobs_service.http.errors import handle_errors, problem_response, redirect
from gpujobs_service.http.exchange import SCOPE_KEY, Exchange
from gpujobs_service.http.routes import (
    arrays,
    devices,
    events,
    health,
    infer,
    jobs,
    keys,
    metrics,
    models,
    ops,
    page,
    programs,
    repository,
    statistics,
    v2,
)
from gpujobs_service.http.routes.job_route import JobRoute
from gpujobs_service.http.routes.submit import SubmitRoute
from gpujobs_service.jobs.durable import DurableQueue
from gpujobs_service.jobs.runner import Runner
from gpujobs_service.service import Service
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory.buffers import ResourceScope


class Application:
    def __init__(self, service: Service, runner: Runner, durable_queue: DurableQueue) -> None:
        settings = service.settings
        self._authenticate = Authenticator(settings, service.keyring)
        self._cors = Cors(settings.cors_origins) if settings.cors_origins else None
        self._root = settings.root_path
        self._stopping = service.stopping
        self._pool = service.pool
        self._submit = SubmitRoute(service, runner, durable_queue)
        self._infer = infer.InferRoute(service, runner)
        self._longest_direct_body = min(LONGEST_BODY, settings.max_body_bytes, settings.max_json_bytes)
        # /docs serves its own scripts: one from elsewhere, running on this origin, could submit kernels.
        app = self.routes = FastAPIOffline(
            title="gpujobs",
            version=gpujobs.__version__,
            description="A team's GPUs behind plain HTTP.",
            generate_unique_id_function=lambda route: route.name,
            redoc_url=None,
            redirect_slashes=False,
            swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
            telemetry={"tracing": False, "metrics": False, "logs": False},
        )
        app.state.service = service
        app.state.durable_queue = durable_queue
        app.router.routes += [  # So that other methods get a 405.
            Route("/jobs", self._submit, methods=["POST"]),
            Route("/v2/models/{id}/infer", self._infer, methods=["POST"]),
            Route("/v2/models/{id}/versions/{version}/infer", self._infer, methods=["POST"]),
        ]
        protocol = statistics, v2, repository  # `/v2/models/stats` has to come before `/v2/models/{id}`.
        for module in (jobs, events, ops, arrays, programs, models, *protocol, keys, devices, health, metrics, page):
            app.include_router(module.router)
        describe = functools.cache(functools.partial(openapi.describe, app))
        app.openapi = lambda: describe(has_keys=service.keyring.is_required)  # type: ignore[method-assign]
        handle_errors(app, f"{self._root}/docs")
        # A proxy may take the prefix off or leave it on. If a route begins like it, only the first can be told apart.
        beginnings = {(route.path or "/").split("/")[1] for route in iter_route_contexts(app.routes)}
        self._prefix = self._root if self._root and self._root.split("/")[1] not in beginnings else ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange.of(scope)
        try:
            await self._answer(exchange, scope, receive, send)
        except asyncio.CancelledError:  # A stop waits only so long, and uvicorn's answer would be a bare 500.
            if exchange.cycle.response_started or not self._stopping.done():
                raise
            await problem_response(ShuttingDown("the service is stopping"))(scope, receive, send)
        finally:
            del scope[SCOPE_KEY]  # The two refer to each other, and would hold the body until a full collection.

    async def _answer(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        if self._cors:
            self._cors.mark(exchange)
            exchange.share_answer_fields()
        if self._root:
            exchange.path = self._without_prefix(exchange.path)
            if not exchange.path:  # The page's links are relative.
                return await redirect(scope, f"{self._root}/")(scope, receive, send)
            scope = {**scope, "root_path": self._root, "path": self._root + exchange.path}
        try:
            if self._cors and is_preflight(scope["method"], exchange):
                return await self._cors.answer_preflight(exchange)(scope, receive, send)
            exchange.owner = self._authenticate(exchange)
        except Error as error:
            return await problem_response(error)(scope, receive, send)
        if scope["method"] == "HEAD":  # uvicorn has the original scope, and so leaves the body out.
            scope = {**scope, "method": "GET"}
        route = self._job_route(exchange.path) if scope["method"] == "POST" else None
        return await (route or self.routes)(scope, receive, send)

    def route_directly(self, exchange: Exchange, url: bytes) -> DirectRequest | None:
        """Take on a small job. Anything that would be refused before its body is read is left to ASGI."""
        path, _, query = url.partition(b"?")
        exchange.path = path.decode("latin-1")
        if self._prefix:
            exchange.path = self._without_prefix(exchange.path)
        headers = exchange.headers
        length = headers.get(b"content-length")
        if length is None or int(length) > self._longest_direct_body or b"content-encoding" in headers:
            return None
        if not (route := self._job_route(exchange.path)) or b"%" in path or b"#" in query:
            return None
        try:
            exchange.owner = self._authenticate(exchange)
        except Error:
            return None
        exchange.query = str(query, "utf-8", "replace")
        if self._cors:
            self._cors.mark(exchange)
        resources = ResourceScope(self._pool, exchange.owner)
        if int(length) <= INLINE_BYTES:
            return DirectRequest(route.handle, exchange, resources)
        with contextlib.suppress(QueueFull):
            if resources.account.try_to_admit(int(length)):
                return BufferedRequest(route.handle, exchange, resources, int(length))
        resources.release()
        return None

    def _without_prefix(self, path: str) -> str:
        return path.removeprefix(self._prefix) if f"{path}/".startswith(f"{self._prefix}/") else path

    def _job_route(self, path: str) -> JobRoute | None:
        return self._submit if path == "/jobs" else self._infer if infer.PATH.match(path) else None
