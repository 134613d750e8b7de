"""What one would write in an afternoon: FastAPI in front of a process pool."""

import asyncio
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import uvicorn
from fastapi import FastAPI, Request, Response

from benchmarks.peers import Adder, read_flags

adder = functools.cache(Adder)


def add(body: bytes) -> bytes:
    return adder().one(body).tobytes()


if __name__ == "__main__":
    flags, app = read_flags(), FastAPI()
    pool = ProcessPoolExecutor(flags.workers, multiprocessing.get_context("spawn"))

    @app.post("/add")
    async def run(request: Request) -> Response:
        return Response(await asyncio.wrap_future(pool.submit(add, await request.body())))

    uvicorn.run(app, host="127.0.0.1", port=flags.port, log_level="error", access_log=False)
