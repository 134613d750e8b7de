"""What the routes that run jobs have in common. They do without the framework, which is slower than a small job."""

from abc import ABC, abstractmethod

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gpujobs.core.errors import Error
from gpujobs.core.records import problem
from gpujobs_service.http.errors import problem_response, respond_with_problem
from gpujobs_service.http.exchange import Exchange
from gpujobs_service.jobs.job import as_error
from gpujobs_service.jobs.runner import Runner
from gpujobs_service.service import Service
from gpujobs_workers.memory.buffers import Block, ResourceScope


class JobRoute(ABC):
    def __init__(self, service: Service, runner: Runner) -> None:
        self._service = service
        self._runner = runner

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Receive a body through ASGI, and then handle the request as a small one is handled."""
        exchange = Exchange.of(scope)
        with ResourceScope(self._service.pool, exchange.owner) as resources:
            try:
                body = await self._receive(scope, receive, resources)
            except ClientDisconnect:
                exchange.abandon()
            except Error as error:
                await problem_response(error)(scope, receive, send)
            else:
                await self.handle(exchange, body, resources)

    async def handle(self, exchange: Exchange, body: Block, resources: ResourceScope) -> None:
        try:
            await self._answer(exchange, body, resources)
        except ClientDisconnect:
            exchange.abandon()
        except Exception as exception:
            error = as_error(exception)
            await respond_with_problem(exchange, problem(error, error.job))
        finally:
            resources.release()

    @abstractmethod
    async def _receive(self, scope: Scope, receive: Receive, resources: ResourceScope) -> Block: ...

    @abstractmethod
    async def _answer(self, exchange: Exchange, body: Block, resources: ResourceScope) -> None: ...
