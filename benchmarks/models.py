"""A small transformer and two ResNets over HTTP, beside ONNX Runtime in this process on the same device.

It measures what one request's round trip adds, what share of the in-process rate many single-row clients get, and how
soon a small model answers beside an endless one.
"""

import argparse
import contextlib
import json
import os
import selectors
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx.parser

from benchmarks import networks, servers
from benchmarks.client import Client, npy, request
from benchmarks.networks import Feed, Network
from gpujobs_service.jobs.batching import padded_rows

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

CLIENTS = 32
BATCHING = {"no batching": "", "`max_batch=32`": "max_batch=32"}
DATATYPES = {"int64": "INT64", "float32": "FP32"}
SMALL = "(float[n] x) => (float[n] y) { y = Mul(x, x) }"
ENDLESS = """(float[n] x) => (float[n] y) <int64 count = {4611686018427387904}, bool yes = {1}> {
    y = Loop(count, yes, x) <body = pass (int64 i, bool go, float[n] a) => (bool on, float[n] b) {
        on = Identity(go)
        b = Neg(a)
    }>
}"""


def open_session(file: bytes, device: str, *, tf32: bool) -> onnxruntime.InferenceSession:
    if device != "cuda":
        return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(file, providers=[("CUDAExecutionProvider", {"use_tf32": int(tf32)})])
    if "CUDAExecutionProvider" not in session.get_providers():
        raise SystemExit("ONNX Runtime's CUDA provider does not start in this process")
    return session


def as_job(feed: Feed, model: str = "measured") -> bytes:
    return request(f"/jobs?op=onnx&model={model}", npy(*feed.values()), Accept="application/x-npy")


def as_inference(feed: Feed) -> bytes:
    inputs = [
        {
            "name": name,
            "datatype": DATATYPES[tensor.dtype.name],
            "shape": tensor.shape,
            "parameters": {"binary_data_size": tensor.nbytes},
        }
        for name, tensor in feed.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = head + b"".join(tensor.tobytes() for tensor in feed.values())
    return request("/v2/models/measured/infer", body, Inference_Header_Content_Length=str(len(head)))


def upload(port: int, model: str, file: bytes, query: str = "") -> None:
    with contextlib.closing(Client(port)) as client:
        client.exchange(request(f"/models/{model}?timeout_s=600&{query}", file, "PUT"))


def check(answer: memoryview, expected: np.ndarray) -> None:
    """Either kind of answer ends with the values. The tolerance leaves room for TF32."""
    values = np.frombuffer(answer[-expected.nbytes :], "f4")
    np.testing.assert_allclose(values, expected.ravel(), atol=3e-3 * np.abs(expected).max())


def settle() -> None:
    """After a run, ONNX Runtime's threads spin for up to a second or so, which would slow whoever comes next."""
    while True:
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.01:
            return


def times_ms(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (since := time.perf_counter()) < deadline or not times:
        call()
        times.append((time.perf_counter() - since) * 1000)
    return times


def median_ms(call: Callable[[], object], seconds: float) -> float:
    call()
    settle()
    return statistics.median(times_ms(call, seconds))


def one_client(port: int, network: Network, local: onnxruntime.InferenceSession, rounds: int) -> None:
    """The three take turns, so that a change in the machine's speed reaches them alike."""
    feed = network.feed(1)
    job, inference = as_job(feed), as_inference(feed)
    with contextlib.closing(Client(port)) as client:
        calls = {
            "ONNX Runtime in the caller's process": lambda: local.run(None, feed),
            "`POST /jobs`, .npy": lambda: client.exchange(job),
            "`/v2`, binary tensors": lambda: client.exchange(inference),
        }
        for prepared in (job, inference):
            check(client.exchange(prepared), local.run(None, feed)[0])
        times = np.array([[median_ms(call, 0.3) for call in calls.values()] for _ in range(rounds)])
    print(f"\n| {network.title}: one row | median, ms | added, ms |\n|---|---|---|")
    for name, own, added in zip(calls, times.T, times.T - times[:, 0], strict=True):
        extra = f"{np.median(added):.2f} ({added.min():.2f} to {added.max():.2f})" if added.any() else ""
        print(f"| {name} | {np.median(own):.2f} | {extra} |")


def many_clients(port: int, feeds: list[Feed], expected: list[np.ndarray], seconds: float) -> tuple[float, list[float]]:
    """Return the rate and the latencies. One thread serves all connections, since threads would slow each other."""
    requests = list(map(as_inference, feeds))
    times, sent_at = [], {}
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as waiting:
        clients = [stack.enter_context(contextlib.closing(Client(port))) for _ in feeds]
        start = time.perf_counter()
        for number, client in enumerate(clients):
            waiting.register(client, selectors.EVENT_READ, number)
            sent_at[number] = time.perf_counter()
            client.send(requests[number])
        while waiting.get_map():
            for key, _ in waiting.select():
                client = clients[key.data]
                answer, now = client.receive(), time.perf_counter()
                times.append((now - sent_at[key.data]) * 1000)
                if now < start + seconds:
                    sent_at[key.data] = now
                    client.send(requests[key.data])
                else:
                    check(answer, expected[key.data])
                    waiting.unregister(client)
        return len(times) / (now - start), times


def batching(port: int, network: Network, local: onnxruntime.InferenceSession, query: str, seconds: float) -> None:
    whole = network.feed(CLIENTS)
    feeds = [{name: rows[row : row + 1] for name, rows in whole.items()} for row in range(CLIENTS)]
    expected = list(local.run(None, whole)[0])
    in_process = CLIENTS * 1000 / median_ms(lambda: local.run(None, whole), seconds)
    print(f"\n| {network.title}: {CLIENTS} clients | rows a second | of in-process | median, ms | 99%, ms |")
    print(f"|---|---|---|---|---|\n| in the caller's process, {CLIENTS} rows at a time | {in_process:,.0f} | | | |")
    for title, settings in BATCHING.items():
        upload(port, "measured", network.file, f"{query}&{settings}")
        settle()
        with contextlib.closing(Client(port)) as client:  # cuDNN plans a convolution once for each size of batch.
            for count in {padded_rows(count) for count in range(1, CLIENTS + 1 if settings else 2)}:
                client.exchange(as_job({name: rows[:count] for name, rows in whole.items()}))
        many_clients(port, feeds, expected, seconds / 2)
        rate, times = many_clients(port, feeds, expected, seconds)
        median, worst = np.percentile(times, [50, 99])
        print(f"| {title} | {rate:,.0f} | {rate / in_process:.0%} | {median:.1f} | {worst:.1f} |")


def beside_an_endless_model(device: str) -> None:
    print("| a small model, ms | alone | beside an endless one, the first time | then the median | and the worst |")
    print("|---|---|---|---|---|")
    for instances in (1, 2):
        with servers.gpujobs("--devices", device) as server:
            times = " | ".join(f"{ms:.2f}" for ms in small_models_ms(server, instances))
        print(f"| `instances={instances}` | {times} |")


def small_models_ms(server: servers.Server, instances: int) -> list[float]:
    for model, graph, query in [("small", SMALL, f"instances={instances}"), ("endless", ENDLESS, "")]:
        text = f'<ir_version: 8, opset_import: ["" : 17]> model {graph}'
        upload(server.port, model, onnx.parser.parse_model(text).SerializeToString(), query)
    with contextlib.closing(Client(server.port)) as client:
        client.exchange(request("/v2/repository/models/small/load", b"{}"))
    while "spare" not in [worker["role"] for worker in server.get("/devices")["devices"][0]["workers"]]:
        time.sleep(0.1)
    feed = {"x": np.full(1, 3, "f4")}
    small = as_job(feed, "small")
    with contextlib.closing(Client(server.port)) as client, contextlib.closing(Client(server.port)) as other:
        alone = statistics.median(times_ms(lambda: client.exchange(small), 0.5))
        other.send(as_job(feed, "endless"))
        time.sleep(0.5)
        first, *later = times_ms(lambda: check(client.exchange(small), feed["x"] ** 2), 3)
    return [alone, first, statistics.median(later), max(later)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    has_gpu = Path("/dev/nvidiactl").exists()
    parser.add_argument("--device", choices=["cuda", "onnx"], default="cuda" if has_gpu else "onnx")
    parser.add_argument("--tf32", action="store_true", help="on both sides")
    parser.add_argument("--model", type=Path, help="MiniLM's .onnx file, if not from Hugging Face")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--pixels", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()

    query = f"tf32={str(options.tf32).lower()}"
    with servers.gpujobs("--devices", options.device) as server:
        print(f"{server.get('/devices')['devices'][0]['name']}, ONNX Runtime {onnxruntime.__version__}")
        resnets = networks.resnet(18, options.pixels), networks.resnet(50, options.pixels)
        for network in (networks.transformer(options.tokens, options.model), *resnets):
            local = open_session(network.file, options.device, tf32=options.tf32)
            upload(server.port, "measured", network.file, query)
            one_client(server.port, network, local, options.rounds)
            batching(server.port, network, local, query, options.seconds)
    print()
    beside_an_endless_model(options.device)


if __name__ == "__main__":
    main()
