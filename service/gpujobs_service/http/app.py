"""The application."""

import functools

from fastapi_offline import FastAPIOffline
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import gpujobs
from gpujobs_service.http import openapi
from gpujobs_service.http.auth import RequireKey, SameOrigin
from gpujobs_service.http.errors import handle_errors
from gpujobs_service.http.routes import arrays, devices, health, infer, jobs, metrics, models, ops, page, programs, v2
from gpujobs_service.http.routes.submit import SubmitJob
from gpujobs_service.jobs.attend import Attendant
from gpujobs_service.jobs.durable import DurableQueue
from gpujobs_service.jobs.shortcuts import Shortcuts
from gpujobs_service.service import Service


def create_app(service: Service, durable_queue: DurableQueue, shortcuts: Shortcuts) -> ASGIApp:
    # /docs serves its own scripts: one from elsewhere, running on this origin, could submit kernels.
    app = FastAPIOffline(
        title="gpujobs",
        version=gpujobs.__version__,
        description="A team's GPUs behind plain HTTP.",
        redoc_url=None,
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.service, app.state.durable_queue = service, durable_queue
    attendant = Attendant(service)
    run_job, run_model = SubmitJob(service, durable_queue, attendant, shortcuts), infer.InferRoute(service, attendant)
    app.router.routes += [  # So that other methods get a 405.
        Route("/jobs", run_job, methods=["POST"]),
        Route("/v2/models/{id}/infer", run_model, methods=["POST"]),
        Route("/v2/models/{id}/versions/{version}/infer", run_model, methods=["POST"]),
    ]
    for module in (jobs, ops, arrays, programs, models, v2, devices, health, metrics, page):
        app.include_router(module.router)
    app.openapi = functools.cache(lambda: openapi.describe(app, has_keys=bool(service.keys)))  # type: ignore[method-assign]
    handle_errors(app)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["method"] == "POST" else ""
        await (run_job if path == "/jobs" else run_model if infer.PATH.match(path) else app)(scope, receive, send)

    if service.keys:
        return RequireKey(dispatch, service.keys)
    return SameOrigin(dispatch, service.settings)
