"""For the tests of the client and the command line."""

import json
from typing import NamedTuple

import httpx


class Spy(httpx.HTTPTransport):
    """The usual transport, which notes the requests."""

    def __init__(self):
        super().__init__(verify=False)
        self.requests = []

    def handle_request(self, request):
        self.requests.append(request)
        return super().handle_request(request)


class Finished(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)
