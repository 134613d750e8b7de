"""A method that is written once, as a coroutine, and that blocks on a `Client` and is awaited on an `AsyncClient`."""

import functools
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
    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    @overload
    def __get__(self, client: _Blocking, owner: object) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: _Async, owner: object) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, client: None, owner: object) -> Self: ...
    def __get__(self, client: Any, owner: object) -> Any:
        @functools.wraps(self._method)
        def method(client: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return client._session.deliver(self._method(client, *args, **kwargs))

        return method if client is None else method.__get__(client)
