"""Requests that arrive at a set rate: how long each waits, and whether memory stays flat."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from benchmarks.contenders import Contender, Deployment
from benchmarks.drain import Drain, wait_for_replies
from benchmarks.meter import Meter
from benchmarks.rig import Record
from benchmarks.trial import Bench, Figures, checked_replies
from benchmarks.workloads import Workload, require

_SLICE_SECONDS = 5


class Sender:
    def __init__(self, deployment: Deployment, records: Iterator[Record], linger_ms: int = 0) -> None:
        self._topic, self._records = deployment.requests, records
        self._producer = deployment.rig.producer(**{"linger.ms": linger_ms, "delivery.report.only.error": True})

    def send(self, count: int, rate: float) -> None:
        """At random times, as independent callers would."""
        due = time.monotonic() + np.random.default_rng(0).exponential(1 / rate, count).cumsum()
        sent = 0
        while sent < count:
            time.sleep(max(due[sent] - time.monotonic(), 0.001 if rate > 1000 else 0))
            ready = min(int(due.searchsorted(time.monotonic(), "right")) - sent, 10_000)
            for value, key, headers in islice(self._records, ready):
                self._producer.produce(self._topic, value, key, headers=headers)
            sent += ready
            if len(self._producer) > 50_000:
                self._producer.flush()
        self._producer.flush()


@dataclass(frozen=True)
class Delay:
    """From the broker's append of a request to that of its reply. Its clock ticks in ms; the mean is finer."""

    workload: Workload
    contender: Contender
    load: int
    seconds: float = 10

    def __call__(self, bench: Bench) -> Figures:
        warm_up, count = 200, bench.scaled(self.load * self.seconds)
        with bench.deploy(self.workload) as deployment:
            sender = Sender(deployment, iter([self.workload.record(number) for number in range(warm_up + count)]))
            with self.contender.run(deployment) as process:
                meter = Meter(process.pid)
                for sent in warm_up // 2, warm_up:
                    sender.send(warm_up // 2, 200)
                    wait_for_replies(deployment, process, meter, sent)
                with bench.profiling(process.pid):
                    sender.send(count, self.load)
                wait_for_replies(deployment, process, meter, warm_up + count)
            asked = np.empty(warm_up + count)
            for request in bench.rig.read([deployment.requests], self.workload.partitions):
                asked[int(request.key()[1:])] = request.timestamp()[1] / 1000
            delays = 1000 * (checked_replies(deployment, warm_up + count) - asked)[warm_up:]
        return {"load": count / np.ptp(asked[warm_up:]), "mean": delays.mean(), "p99": np.percentile(delays, 99)}


@dataclass(frozen=True)
class Soak:
    """Holds half of the rate at which the contender drains a backlog.

    The topics keep only the last minute, so the replies are counted and not read, and the load pauses whenever the
    contender is five seconds behind. The rate that is reported shows how often that was.
    """

    workload: Workload
    contender: Contender

    def __call__(self, bench: Bench) -> Figures:
        load = Drain(self.workload, self.contender)(bench)["rate"] / 2
        each, sent, memory = round(load * _SLICE_SECONDS), 0, []
        with (
            bench.deploy(self.workload, retention=60_000) as deployment,
            self.contender.run(deployment) as process,
            ThreadPoolExecutor(1) as pool,
        ):
            self.contender.wait_ready(deployment, process)
            sender = Sender(deployment, cycle(map(self.workload.record, range(100_000))), linger_ms=20)
            meter, start = Meter(process.pid), time.time()
            while (minutes := (time.time() - start) / 60) < bench.minutes or len(memory) < 4:
                while sent - bench.rig.count(deployment.replies, 4) > each:
                    require(process.running, "it has stopped")
                    meter.watch(0.1)
                sending = pool.submit(sender.send, each, load)
                while not sending.done():
                    meter.watch(0.1)
                sending.result()
                sent += each
                memory.append(meter.resident_mib)
                if len(memory) % 12 == 1:
                    print(f"{minutes:5.1f} min: {memory[-1]:.1f} MiB, {sent:,} sent at {load:,.0f}/s", file=sys.stderr)
            wait_for_replies(deployment, process, meter, sent)
            require(bench.rig.count(deployment.replies, 4) == sent, "some requests have two replies")
            require(not bench.rig.count([deployment.dead_letters], 4), "some requests failed")
            figures = meter.figures(sent, start, time.time())
        _, second_quarter, _, last_quarter = map(np.median, np.array_split(memory, 4))
        return figures | {"growth": 100 * (last_quarter / second_quarter - 1)}
