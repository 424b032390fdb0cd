"""Callers that each wait for one reply before they send the next."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import confluent_kafka as kafka

from benchmarks.checker import check
from benchmarks.contenders import Contender, Deployment
from benchmarks.meter import Meter
from benchmarks.rig import Record
from benchmarks.trial import Bench, Figures
from benchmarks.workloads import Floats, require_close
from inferstream.client import AsyncClient, Client

Replies = dict[int, Any]
"""By the number of the request."""
Ask = Callable[[range], Replies]
Interface = Callable[[Deployment, int], AbstractContextManager[Ask]]
"""Connects that many callers."""


@dataclass(frozen=True)
class Calls:
    """The callers run in this process, and their CPU time is given apart from the contender's."""

    workload: Floats
    contender: Contender
    interface: Interface
    callers: int
    count: int

    def __call__(self, bench: Bench) -> Figures:
        warm_up, count = 5 * self.callers + 50, bench.scaled(self.count)
        with bench.deploy(self.workload) as deployment, self.contender.run(deployment) as process:
            self.contender.wait_ready(deployment, process)
            with self.interface(deployment, self.callers) as ask:
                replies, meter = ask(range(warm_up)), Meter(process.pid)
                with bench.profiling(process.pid):
                    meter.watch()
                    start, cpu_before = time.time(), time.process_time()
                    replies |= ask(range(warm_up, warm_up + count))
                    end, cpu_seconds = time.time(), time.process_time() - cpu_before
                    meter.watch()
        self._check(replies)
        waited = self.callers * (end - start)
        return meter.figures(count, start, end) | {"mean": 1e3 * waited / count, "caller": 1e6 * cpu_seconds / count}

    def _check(self, replies: Replies) -> None:
        workload = self.workload
        if isinstance(replies[0], bytes):
            records = (Record(replies[n], *workload.record(n)[1:]) for n in replies)
            return check(workload, len(replies), ((0, record) for record in records))
        for number, result in replies.items():
            require_close(result.output["y"], workload.y[number % workload.variants])


@contextmanager
def bare_http(deployment: Deployment, callers: int) -> Iterator[Ask]:
    """On bare sockets, since an HTTP library would take more CPU than the servers that are measured."""
    path = deployment.workload.path.encode()
    head = b"POST %s HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/msgpack\r\nContent-Length: " % path

    async def call(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, number: int) -> bytes:
        body = deployment.workload.value(number, "")
        writer.write(b"%s%d\r\n\r\n%s" % (head, len(body), body))
        length = re.search(rb"Content-Length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
        return await reader.readexactly(int(length[1]))

    with asyncio.Runner() as runner:
        connections = [runner.run(asyncio.open_connection("127.0.0.1", deployment.port)) for _ in range(callers)]
        yield lambda numbers: runner.run(_on_tasks([partial(call, *connection) for connection in connections], numbers))
        for _, writer in connections:
            writer.close()


@contextmanager
def bare_kafka(deployment: Deployment, callers: int) -> Iterator[Ask]:
    """The raw round trip of a lone caller, with confluent-kafka."""
    producer = deployment.rig.producer(**{"linger.ms": 0, "delivery.report.only.error": True})

    def call(number: int) -> bytes:
        producer.produce(deployment.requests, deployment.workload.value(number, ""))
        return consumer.poll(60).value()

    with closing(kafka.Consumer({"bootstrap.servers": deployment.rig.bootstrap, "group.id": "caller"})) as consumer:
        consumer.assign([kafka.TopicPartition(deployment.replies[0], partition, 0) for partition in range(4)])
        yield lambda numbers: {number: call(number) for number in numbers}


@contextmanager
def blocking_client(deployment: Deployment, callers: int, *, over_http: bool = False) -> Iterator[Ask]:
    with _open(Client, deployment, over_http) as client, ThreadPoolExecutor(callers) as threads:
        call = partial(_infer, client, deployment.workload)
        yield lambda numbers: dict(zip(numbers, threads.map(call, numbers), strict=True))


@contextmanager
def async_client(deployment: Deployment, callers: int, *, over_http: bool = False) -> Iterator[Ask]:
    client = _open(AsyncClient, deployment, over_http)
    with asyncio.Runner() as runner:
        yield lambda numbers: runner.run(_on_tasks([partial(_infer, client, deployment.workload)] * callers, numbers))
        runner.run(client.close())


def _open(kind: type, deployment: Deployment, over_http: bool) -> Any:
    return kind(deployment.file("toml"), **({"url": f"http://127.0.0.1:{deployment.port}"} if over_http else {}))


def _infer(client: Client | AsyncClient, workload: Floats, number: int) -> Any:
    return client.infer(workload.model.name, {"x": workload.x[number % workload.variants]})


async def _on_tasks(calls: list[Callable[[int], Awaitable[Any]]], numbers: range) -> Replies:
    waiting, replies = iter(numbers), {}

    async def keep_calling(call: Callable[[int], Awaitable[Any]]) -> None:
        for number in waiting:
            replies[number] = await call(number)

    await asyncio.wait_for(asyncio.gather(*map(keep_calling, calls)), 120)
    return replies
