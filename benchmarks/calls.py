"""Callers that each wait for one reply before they send the next."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.checker import check
from benchmarks.contenders import Contender, Deployment
from benchmarks.meter import Meter
from benchmarks.rig import Record
from benchmarks.trial import Bench, Figures
from benchmarks.workloads import Floats

Call = Callable[[int], Awaitable[Any]]
"""From the number of a request to its reply."""


class Interface:
    """A way to call the contender."""

    def connect(self, deployment: Deployment, callers: int) -> AbstractAsyncContextManager[list[Call]]:
        raise NotImplementedError

    def check(self, workload: Floats, replies: dict[int, Any]) -> None:
        sent = {number: workload.record(number) for number in replies}
        check(workload, len(sent), ((0, Record(replies[n], key, headers)) for n, (_, key, headers) in sent.items()))


class Http(Interface):
    """On bare sockets, since an HTTP library would take more CPU than the servers that are measured."""

    @asynccontextmanager
    async def connect(self, deployment: Deployment, callers: int) -> AsyncIterator[list[Call]]:
        head = b"POST /v1/infer HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/msgpack\r\nContent-Length: "

        def caller(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Call:
            async def call(number: int) -> bytes:
                body = deployment.workload.value(number, "")
                writer.write(b"%s%d\r\n\r\n%s" % (head, len(body), body))
                length = re.search(rb"Content-Length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
                return await reader.readexactly(int(length[1]))

            return call

        connections = [await asyncio.open_connection("127.0.0.1", deployment.port) for _ in range(callers)]
        yield [caller(*connection) for connection in connections]
        for _, writer in connections:
            writer.close()


@dataclass(frozen=True)
class Calls:
    """The CPU time and memory are the contender's; the callers run in this process."""

    workload: Floats
    contender: Contender
    interface: Interface
    callers: int
    count: int

    def __call__(self, bench: Bench) -> Figures:
        warm_up, count = 5 * self.callers + 50, bench.scaled(self.count)
        replies: dict[int, Any] = {}

        async def call_all(calls: list[Call], numbers: range) -> None:
            async def keep_calling(call: Call) -> None:
                for number in waiting:
                    replies[number] = await call(number)

            waiting = iter(numbers)
            await asyncio.wait_for(asyncio.gather(*map(keep_calling, calls)), 120)

        async def measure(meter: Meter) -> Figures:
            async with self.interface.connect(deployment, self.callers) as calls:
                await call_all(calls, range(warm_up))
                with bench.profiling(process.pid):
                    meter.watch(0.02)
                    start = time.time()
                    await call_all(calls, range(warm_up, warm_up + count))
                    end = time.time()
                    meter.watch(0.02)
            return meter.figures(count, start, end) | {"mean": 1000 * self.callers * (end - start) / count}

        with bench.deploy(self.workload) as deployment, self.contender.run(deployment) as process:
            self.contender.wait_ready(deployment, process)
            figures = asyncio.run(measure(Meter(process.pid)))
        self.interface.check(self.workload, replies)
        return figures
