"""all-MiniLM-L6-v2 over HTTP, beside ONNX Runtime in this process; then many clients, without batching and with it."""

import argparse
import contextlib
import json
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import servers
from benchmarks.client import Client, npy, request

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

TOKENS, WIDTH, CLIENTS = 16, 384, 32
BATCHING = {"none": "", "`max_batch=32`": "?max_batch=32", "and `max_wait_ms=2`": "?max_batch=32&max_wait_ms=2"}

Feed = dict[str, np.ndarray]


def sentence() -> Feed:
    ids = np.random.default_rng().integers(1000, 2000, (1, TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def as_job(feed: Feed) -> bytes:
    return request("/jobs?op=onnx&model=minilm", npy(*feed.values()), Accept="application/x-npy")


def as_inference(feed: Feed) -> bytes:
    inputs = [
        {"name": name, "datatype": "INT64", "shape": each.shape, "parameters": {"binary_data_size": each.nbytes}}
        for name, each in feed.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = head + b"".join(each.tobytes() for each in feed.values())
    return request("/v2/models/minilm/infer", body, Inference_Header_Content_Length=str(len(head)))


def check(answer: memoryview, expected: np.ndarray) -> None:
    """Either kind of answer ends with the values."""
    np.testing.assert_allclose(np.frombuffer(answer[-expected.nbytes :], "f4"), expected.ravel(), atol=1e-4)


def settle() -> None:
    """After a run, ONNX Runtime's threads spin for up to a second or so, which would slow whoever comes next."""
    while True:
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.01:
            return


def median_ms(call: Callable[[], object], count: int = 100) -> float:
    settle()
    times = []
    for _ in range(count):
        since = time.perf_counter()
        call()
        times.append((time.perf_counter() - since) * 1000)
    return statistics.median(times)


def one_client(client: Client, local: onnxruntime.InferenceSession, rounds: int) -> None:
    feed = sentence()
    job, inference = as_job(feed), as_inference(feed)
    calls = {
        "ONNX Runtime in the caller's process": lambda: local.run(None, feed),
        "`POST /jobs`, .npy": lambda: client.exchange(job),
        "`/v2`, binary tensors": lambda: client.exchange(inference),
    }
    for prepared in (job, inference):
        check(client.exchange(prepared), local.run(None, feed)[0])
    times = np.array([[median_ms(call) for call in calls.values()] for _ in range(rounds)])
    print(f"| one sentence of {TOKENS} tokens | median, ms | added, ms |\n|---|---|---|")
    for name, own, added in zip(calls, times.T, times.T - times[:, 0], strict=True):
        extra = f"{np.median(added):.2f} ({added.min():.2f} to {added.max():.2f})" if added.any() else ""
        print(f"| {name} | {np.median(own):.2f} | {extra} |")


def many_clients(port: int, local: onnxruntime.InferenceSession, seconds: float) -> list[float]:
    feeds = [sentence() for _ in range(CLIENTS)]
    expected = [local.run(None, feed)[0] for feed in feeds]
    settle()
    deadline = time.perf_counter() + seconds

    def call(feed: Feed, wanted: np.ndarray) -> list[float]:
        prepared, times = as_job(feed), []
        with contextlib.closing(Client(port)) as client:
            while (since := time.perf_counter()) < deadline:
                answer = client.exchange(prepared)
                times.append((time.perf_counter() - since) * 1000)
            check(answer, wanted)
        return times

    with ThreadPoolExecutor(CLIENTS) as pool:
        return [each for times in pool.map(call, feeds, expected) for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="its .onnx file, if not from Hugging Face")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()

    model = Path(options.model or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes()
    local = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    with servers.gpujobs("--devices", "onnx") as server, contextlib.closing(Client(server.port)) as client:
        client.exchange(request("/models/minilm", model, "PUT"))
        print(f"{server.get('/devices')['devices'][0]['name']}, ONNX Runtime {onnxruntime.__version__}\n")
        one_client(client, local, options.rounds)
        print(
            f"\n| batching, {CLIENTS} clients | jobs a second | median, ms | 99th percentile, ms |\n|---|---|---|---|"
        )
        for name, query in BATCHING.items():
            with contextlib.closing(Client(server.port)) as uploader:
                uploader.exchange(request(f"/models/minilm{query}", model, "PUT"))
            times = many_clients(server.port, local, options.seconds)
            median, worst = np.percentile(times, [50, 99])
            print(f"| {name} | {len(times) / options.seconds:,.0f} | {median:.1f} | {worst:.1f} |")


if __name__ == "__main__":
    main()
