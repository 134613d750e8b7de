"""Keys share a device by time."""

import asyncio
import time

import numpy as np
import pytest

from gpujobs_workers.ipc.messages import Measure, Measured
from gpujobs_workers.scheduling.call import Call, CallContext, Reply
from gpujobs_workers.scheduling.lane import Lane, Transport
from tests.api.test_async import ADD, ENDLESS, running, values
from tests.support.harness import Server, eventually

KEYS = {"GPUJOBS_API_KEYS": "one:first,two:second"}


def test_short_jobs_get_past_another_keys_long_one_but_not_their_own(tmp_path, computer):
    device = computer["id"]
    endless, add = ENDLESS | {"device": device}, ADD | {"device": device}
    with Server(tmp_path, "--devices", device.partition(":")[0], env=KEYS, key="first") as gpu:
        other = gpu.with_key("second")
        long, own_short = running(gpu, gpu.submit(endless)), gpu.submit(add)
        other.put("x", np.arange(1 << 20))
        assert [other.data(add) for _ in range(3)] == [[4, 6]] * 3
        assert other.data(op="max", inputs=[{"array": "x"}], device=device) == (1 << 20) - 1
        assert "secondary" in [worker["role"] for worker in gpu.device(device)["workers"]]
        assert [gpu.record(url, wait=0)["status"] for url in (long, own_short)] == ["running", "queued"]
        gpu.http.post(f"{long}/cancel")
        assert values(gpu.record(own_short)) == [4, 6]


def test_cancelling_on_the_secondary_worker_spares_the_long_job(tmp_path):
    with Server(tmp_path, "--devices", "numpy", env=KEYS, key="first") as gpu:
        other = gpu.with_key("second")
        long, primary = running(gpu, gpu.submit(ENDLESS)), gpu.worker("numpy")
        assert other.http.post(f"{running(other, other.submit(ENDLESS))}/cancel").json()["status"] == "cancelled"
        assert other.data(ADD) == [4, 6]
        assert (gpu.record(long, wait=0)["status"], gpu.worker("numpy")) == ("running", primary)
        gpu.http.post(f"{long}/cancel")
        eventually(lambda: gpu.data(ADD))


class SimulatedWorker(Transport):
    """A worker whose calls take exactly their expected time, on a clock that it moves itself."""

    def __init__(self):
        super().__init__()
        self.now = 1000.0
        self.used_s = {}

    def is_ready(self):
        return True

    def send(self, calls):
        pass

    def abandon(self, call):
        pass

    def step(self):
        if not self.in_flight:
            self.now += 1e-4
            self.lane.dispatch()
            return
        call = self.in_flight[0]
        self.now += call.expected_s
        self.used_s[call.context.owner] = self.used_s.get(call.context.owner, 0) + call.expected_s
        self.lane.finish(self, call, Reply(Measured(0), b""), call.expected_s, self.now)
        self.lane.advance(self, self.now)


@pytest.mark.parametrize(
    ("first", "second"),
    [((0.2, 2), (0.0005, 1)), ((0.2, 16), (0.0002, 16)), ((0.01, 16), (0.2, 1)), ((0.0019, 16), (0.0002, 1))],
    ids=str,
)
def test_two_keys_that_flood_a_lane_each_get_about_half_of_its_time(monkeypatch, first, second):
    """Each key is so many callers, whose calls take so many seconds."""
    worker = SimulatedWorker()

    async def flood(lane, owner, seconds):
        while True:
            call = Call(Measure(), CallContext(60, owner=owner))
            call.expected_s, call.is_pipelined = seconds, seconds <= 0.002
            await lane.call(call, Measured)

    async def simulate():
        lane = Lane("simulated", 100, worker)
        loads = {"first": first, "second": second}.items()
        callers = [
            asyncio.create_task(flood(lane, key, seconds)) for key, (seconds, count) in loads for _ in range(count)
        ]
        while worker.now < 1004:
            await asyncio.sleep(0)
            worker.step()
        shares = [seconds / (worker.now - 1000) for seconds in worker.used_s.values()]
        for caller in callers:
            caller.cancel()
        while not all(caller.done() for caller in callers):
            await asyncio.sleep(0)
            worker.step()
        return shares

    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: worker.now)
        shares = asyncio.run(simulate())
    assert (len(shares), min(shares) > 0.4) == (2, True), shares
