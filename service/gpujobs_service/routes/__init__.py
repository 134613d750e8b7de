"""The routes. Each finds the service in its application's state."""

from typing import cast

from starlette.requests import Request

from gpujobs_service.service import Service


def service_of(request: Request) -> Service:
    return cast(Service, request.app.state.service)
