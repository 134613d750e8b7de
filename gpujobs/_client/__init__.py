"""The Python client."""

from gpujobs._client.clients import AsyncClient, Client
from gpujobs._client.kernel import Kernel
from gpujobs._client.remote import RemoteArray
from gpujobs._client.results import Result
from gpujobs.core.records import ArrayRecord, DeviceRecord, JobRecord, ModelRecord, ProgramRecord

__all__ = [
    "ArrayRecord",
    "AsyncClient",
    "Client",
    "DeviceRecord",
    "JobRecord",
    "Kernel",
    "ModelRecord",
    "ProgramRecord",
    "RemoteArray",
    "Result",
]
