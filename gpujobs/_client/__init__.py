"""The Python client."""

from gpujobs._client.clients import AsyncClient, Client
from gpujobs._client.jobs import Result
from gpujobs._client.kernel import Kernel
from gpujobs._client.remote import RemoteArray

__all__ = ["AsyncClient", "Client", "Kernel", "RemoteArray", "Result"]
