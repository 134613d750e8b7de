"""A method that is written once, as a coroutine, and that blocks on a `Client` and is awaited on an `AsyncClient`."""

import functools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

if TYPE_CHECKING:
    from gpujobs._client.clients import AsyncClient, Client

P = ParamSpec("P")
T = TypeVar("T")


class operation(Generic[P, T]):
    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    @overload
    def __get__(self, client: "Client", owner: object) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: "AsyncClient", owner: object) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, client: object, owner: object) -> Self: ...
    def __get__(self, client: Any, owner: object) -> Any:
        @functools.wraps(self._method)
        def method(client: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return client._session.deliver(self._method(client, *args, **kwargs))

        return method if client is None else method.__get__(client)
