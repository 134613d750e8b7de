"""One exchange with the service: the key, retries and errors.

The client is written once, as coroutines. With a blocking session none of them suspends, so it needs no event loop.
"""

import abc
import asyncio
import contextlib
import itertools
import json
import os
import random
import time
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import quote

import httpx

from gpujobs._client.transfers import Landing, UploadBody, download
from gpujobs._client.transport import DirectTransport
from gpujobs.core.errors import (
    ERRORS,
    Error,
    InvalidJob,
    QueueTimeout,
    Unauthorized,
    UnexpectedAnswer,
    Unreachable,
    brief,
)
from gpujobs.core.records import Problem
from gpujobs.core.wire.answer import Chunk

T = TypeVar("T")

_CONNECT_S = 10
_LONGEST_PAUSE_S = 60


class ApiCall(NamedTuple):
    method: str
    path: str
    query: Mapping[str, Any] = {}
    """Those that are None are left out."""
    headers: Mapping[str, str] = {}
    body: Sequence[Chunk] = ()
    timeout_s: float | None = None
    """A job has its own limits, so by default an answer may take any time."""


class Answer(NamedTuple):
    content_type: str
    body: memoryview

    def json(self) -> Any:
        try:
            return json.loads(bytes(self.body))
        except ValueError:
            raise self.unexpected() from None

    def unexpected(self) -> UnexpectedAnswer:
        return UnexpectedAnswer(f"the answer is {brief(bytes(self.body[:200]))}; is this a gpujobs service's URL?")


class Options(NamedTuple):
    url: httpx.URL
    key: str
    retries: int
    progress: bool | None

    @classmethod
    def read(cls, url: str | None, key: str | None, retries: int, progress: bool | None) -> "Options":
        url = (url or os.environ.get("GPUJOBS_URL") or "").strip() or "http://localhost:8000"
        key = (os.environ.get("GPUJOBS_API_KEY", "") if key is None else key).strip()
        if not (key.isascii() and key.isprintable()):
            raise Unauthorized("the key has characters that no key has; copy it again")
        with contextlib.suppress(httpx.InvalidURL):
            parsed = httpx.URL(url if "://" in url else f"http://{url}")
            if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 1 << 16:
                return cls(parsed, key, retries, progress)
        raise Unreachable(f"{brief(url)} is not a URL such as http://localhost:8000")

    @property
    def shown_url(self) -> httpx.URL:
        """Without any password."""
        return self.url.copy_with(userinfo=b"")

    def for_httpx(self) -> dict[str, Any]:
        headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        return {"base_url": self.url, "headers": headers}


class Session(abc.ABC):
    http: httpx.Client | httpx.AsyncClient

    def __init__(self, options: Options) -> None:
        self.options = options
        self._landing = Landing()

    async def call(self, call: ApiCall, *, may_retry: bool = True) -> Answer:
        """A job that was told to retry has changed nothing, so that is always safe."""
        if self.http.is_closed:
            raise Unreachable("the client has been closed, and its remote arrays have ended with it")
        for attempt in itertools.count():
            try:
                response, body = await self._exchange(self._request(call))
            except httpx.TransportError as error:
                raise Unreachable(
                    f"no answer from {self.options.shown_url}: {error or type(error).__name__}"
                ) from error
            answer = Answer(response.headers.get("content-type", ""), body)
            if response.is_success:
                break
            refusal, after_s = _refusal(response, answer), response.headers.get("retry-after", "")
            has_waited = isinstance(refusal, QueueTimeout)
            if not (may_retry and after_s.isdecimal() and attempt < self.options.retries) or has_waited:
                raise refusal
            await self._sleep(min(int(after_s) * 2**attempt * random.uniform(1, 1.25), _LONGEST_PAUSE_S))
        return answer

    async def json(self, call: ApiCall) -> Any:
        return (await self.call(call)).json()

    async def get(self, route: str, **query: object) -> Any:
        return await self.json(ApiCall("GET", route, query))

    def _request(self, call: ApiCall) -> httpx.Request:
        upload = UploadBody(call.body, progress=self.options.progress)
        query = {name: value for name, value in call.query.items() if value is not None}
        headers = {**call.headers, "Content-Length": str(upload.nbytes)} if call.body else call.headers
        timeout = httpx.Timeout(call.timeout_s, connect=_CONNECT_S)
        request = self.http.build_request(call.method, call.path, params=query, headers=headers, timeout=timeout)
        request.stream = upload
        return request

    @abc.abstractmethod
    async def _exchange(self, request: httpx.Request) -> tuple[httpx.Response, memoryview]: ...

    @abc.abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abc.abstractmethod
    def deliver(self, work: Coroutine[Any, Any, Any]) -> Any:
        """What the caller of a method gets: the result, or something to await."""


class BlockingSession(Session):
    http: httpx.Client

    def __init__(self, options: Options, transport: httpx.BaseTransport | None) -> None:
        super().__init__(options)
        self.http = httpx.Client(**options.for_httpx(), transport=transport or DirectTransport())

    def deliver(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            work.send(None)
        except StopIteration as done:
            return cast(T, done.value)
        raise AssertionError("a blocking session suspended")

    async def _exchange(self, request: httpx.Request) -> tuple[httpx.Response, memoryview]:
        with contextlib.closing(self.http.send(request, stream=True)) as response:
            return response, await download(response, self._landing, progress=self.options.progress)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class AsyncSession(Session):
    http: httpx.AsyncClient
    loop: asyncio.AbstractEventLoop | None = None
    """That of its last request."""

    def __init__(self, options: Options, transport: httpx.AsyncBaseTransport | None) -> None:
        super().__init__(options)
        limits = httpx.Limits(max_connections=None, keepalive_expiry=30)
        self.http = httpx.AsyncClient(
            **options.for_httpx(), transport=transport or httpx.AsyncHTTPTransport(limits=limits)
        )

    def deliver(self, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        return work

    async def _exchange(self, request: httpx.Request) -> tuple[httpx.Response, memoryview]:
        self.loop = asyncio.get_running_loop()
        async with contextlib.aclosing(await self.http.send(request, stream=True)) as response:
            return response, await download(response, self._landing, progress=self.options.progress)

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


def path(template: str, thing: str, name: str = "") -> str:
    """A route with an id in it, and perhaps a name after that, neither of which can make it another route."""
    if "/" in thing or not thing.strip("."):
        raise InvalidJob(f"{brief(thing)} cannot be an id", field="id")
    return template.format(*[quote(each, safe="").replace(".", "%2E") for each in (thing, name)])


def as_error(problem: Problem) -> Error:
    kind, field, log = ERRORS.get(problem["code"], UnexpectedAnswer), problem.get("field"), problem.get("log")
    reason = problem["detail"].removeprefix(f"{field}: ")
    error = kind(reason, field=field, step=problem.get("step"), phase=problem.get("phase"), log=log)
    error.job = problem.get("job")
    if log:
        error.add_note(log)
    return error


def _refusal(response: httpx.Response, answer: Answer) -> Error:
    if answer.content_type.startswith("application/problem+json"):
        with contextlib.suppress(KeyError):
            return as_error(answer.json())
    return UnexpectedAnswer(f"got {response.status_code} {response.reason_phrase}, and {answer.unexpected()}")
