"""mosec, with nothing between its bytes and the work."""

import sys

import mosec

from benchmarks.peers import Adder, read_flags


class Add(mosec.Worker):
    def __init__(self) -> None:
        self._adder = Adder()

    def deserialize(self, data):
        return data

    def forward(self, data):
        return list(self._adder.many(data)) if isinstance(data, list) else self._adder.one(data)

    def serialize(self, data):
        return data.tobytes()


if __name__ == "__main__":
    flags = read_flags()
    sys.argv[1:] = f"--address 127.0.0.1 --port {flags.port} --timeout 60000 --max-request-size {1 << 30}".split()
    sys.argv += "--log-level", "error"
    server = mosec.Server()
    server.append_worker(Add, num=flags.workers, max_batch_size=flags.batch, max_wait_time=1)
    server.run()
