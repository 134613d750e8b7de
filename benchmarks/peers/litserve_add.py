"""LitServe, with its fast queue, and a server process for each worker."""

from typing import Annotated

import litserve
from fastapi import Body, Response

from benchmarks.peers import Adder, read_flags


class Add(litserve.LitAPI):
    def setup(self, device):
        self._adder = Adder()

    def decode_request(self, request: Annotated[bytes, Body(media_type="application/octet-stream")]):
        return request

    def predict(self, data):
        return self._adder.many(data) if isinstance(data, list) else self._adder.one(data)

    def encode_response(self, output):
        return Response(output.tobytes())


if __name__ == "__main__":
    flags = read_flags()
    api = Add(max_batch_size=flags.batch, batch_timeout=0.001 * (flags.batch > 1))
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=flags.workers, timeout=False, fast_queue=True
    )
    server.run("127.0.0.1", flags.port, log_level="error", generate_client_file=False)
