"""The decorator that lets one coroutine be a blocking method of `Client` and an awaitable one of `AsyncClient`."""

import functools
import types
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from gpujobs._client.session import AsyncSession, BlockingSession

P = ParamSpec("P")
T = TypeVar("T")


class _Blocking(Protocol):
    _session: BlockingSession


class _Async(Protocol):
    _session: AsyncSession


class operation(Generic[P, T]):
    """Decorates a coroutine method, so that the client's session decides whether a call blocks or is awaited."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        @functools.wraps(method)
        def delivering(client: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return client._session.deliver(method(client, *args, **kwargs))

        self._function = delivering
        self.__doc__ = method.__doc__

    @overload
    def __get__(self, client: _Blocking, owner: object) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: _Async, owner: object) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, client: None, owner: object) -> Self: ...
    def __get__(self, client: Any, owner: object) -> Any:
        return self._function if client is None else types.MethodType(self._function, client)
