"""Watches a worker from threads of its own, so that the hot path does nothing for probes, gauges or the page."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice

import msgspec
from tritonclient.grpc import service_pb2

from inferstream.errors import SetupError
from inferstream.pipeline.lane import Lane
from inferstream.pipeline.model import Model
from inferstream.pipeline.replica import Replica
from inferstream.schemas.report import ModelState, Report, Tally
from inferstream.streams.partition import Partition
from inferstream.streams.worker import Worker
from inferstream.telemetry import logs, metrics, watchdog
from inferstream.triton.endpoint import Endpoint
from inferstream.triton.errors import TritonError
from inferstream.web.lag import LagMeter, oldest_by_model
from inferstream.web.siblings import Sibling
from inferstream.web.summary import CHART_SECONDS

log = logging.getLogger(__name__)

_ASKING_SECONDS = 2.0
_MODELS_A_ROUND = 10


class ServerWatch:
    """Asks one Triton server what an idle lane never would: whether it, and its models, are still there."""

    def __init__(self, endpoint: Endpoint, replicas: list[Replica]) -> None:
        self.problem: str | None = None
        self.missing: set[Replica] = set()
        self._endpoint, self._turns = endpoint, cycle(replicas)

    def refresh(self) -> None:
        try:
            self._endpoint.rpc("ServerLive", service_pb2.ServerLiveRequest(), 3)
        except TritonError as error:
            self.problem = logs.redact(f"Triton at {self._endpoint.url} is out of reach: {error}")
            return
        self.problem = None
        asked = {*self.missing, *islice(self._turns, _MODELS_A_ROUND)}
        self.missing = {replica for replica in asked if not replica.problem and not replica.is_ready()}


class Monitor:
    def __init__(self, worker: Worker, sibling: Sibling | None = None) -> None:
        """`sibling` is given to one of several processes."""
        self.worker, self.sibling = worker, sibling
        self.is_stopping = False
        self._lag = LagMeter(worker.config.kafka, worker.config.topics.replies)
        lanes = [lane for model in worker.pipeline.models.values() for lane in model.configured]
        replicas = [replica for lane in lanes for replica in lane.replicas]
        self._servers = {
            endpoint: ServerWatch(endpoint, [replica for replica in replicas if replica.endpoint is endpoint])
            for endpoint in dict.fromkeys(replica.endpoint for replica in replicas)
        }
        self._history: dict[int, dict[str, Tally]] = {}
        self._cpu_seconds = self._kafka_down_at = 0.0
        self._news: str | None = None
        self._closed = threading.Event()

    def start(self) -> None:
        for model in "", *self.worker.config.models:
            metrics.declare(model)
        if self.sibling and self.sibling.is_restart:
            metrics.RESTARTS.inc()
        self._repeat(self._record, 1.0)
        self._repeat(lambda: self._lag.refresh(self._partitions()), _ASKING_SECONDS)
        for server in self._servers.values():
            self._repeat(server.refresh, _ASKING_SECONDS)

    def close(self) -> None:
        self._closed.set()

    def reports(self) -> list[Report]:
        """One for each process that is running."""
        reports = [self.report()]
        for file in self.sibling.others_reports if self.sibling else ():
            with suppress(FileNotFoundError):
                reports.append(msgspec.msgpack.decode(file.read_bytes(), type=Report))
        return sorted(reports, key=lambda report: report.process)

    def unready(self, reports: list[Report]) -> list[str]:
        absent = set(range(1, self.sibling.total + 1 if self.sibling else 1)) - {report.process for report in reports}
        reasons = dict.fromkeys(reason for report in reports for reason in report.unready)
        return [*reasons, *(f"process {number} is starting" for number in sorted(absent))]

    def report(self) -> Report:
        budget, partitions = self.worker.pipeline.budget, self._partitions()
        ages = oldest_by_model(partitions)
        models = {name: self._state(model, ages.get(name, 0)) for name, model in self.worker.pipeline.models.items()}
        pools = {"requests": budget.requests, "work": budget.work, "outcomes": budget.outcomes}
        return Report(
            process=self.sibling.number if self.sibling else 1,
            kafka_problem=self._lag.problem,
            triton_problems={endpoint.url: server.problem for endpoint, server in self._servers.items()},
            unready=self._unready(models),
            stuck=self._stuck(),
            models=models,
            partitions=[self._lag.measure(partition) for partition in partitions],
            memory={name: (pool.used, pool.size) for name, pool in pools.items()},
            incidents=list(metrics.incidents.copy().values()),
            history=self._history,
        )

    def _partitions(self) -> list[Partition]:
        return list(self.worker.writer.partitions.copy().values()) if self.worker.writer else []

    def _state(self, model: Model, age: float) -> ModelState:
        problem = next(filter(None, map(self._problem, model.configured)), None)
        waiting, busy = sum(len(lane.waiting) for lane in model.lanes), sum(lane.busy for lane in model.lanes)
        return ModelState(self.worker.config.models[model.name].task, problem, waiting, busy, age)

    def _problem(self, lane: Lane) -> str | None:
        problems = []
        for replica in lane.replicas:
            server = self._servers[replica.endpoint]
            problem = replica.problem or ("Triton no longer has it ready" if replica in server.missing else None)
            if not (server.problem or problem):
                return None
            problems.append(f"{replica.endpoint.url}: {'out of reach' if server.problem else problem}")
        return logs.redact("; ".join(sorted(problems)))

    def _unready(self, models: dict[str, ModelState]) -> list[str]:
        if self.is_stopping or self.worker.ended.done():
            return ["the worker is stopping"]
        reasons = []
        if self._lag.problem:
            reasons.append(self._lag.problem)
        elif not (self.worker.writer and self.worker.writer.group.is_settled):
            reasons.append(f"joining the Kafka consumer group {self.worker.config.kafka.group}")
        if all(server.problem for server in self._servers.values()):
            reasons += [str(server.problem) for server in self._servers.values()]
        elif all(model.problem for model in models.values()):
            name, model = next(iter(models.items()))
            reasons.append(f"Triton can run none of the models; {name}: {model.problem}")
        return reasons

    def _stuck(self) -> str | None:
        limit = self.worker.config.web.stuck_after
        # Some of the clients' calls block for as long as Kafka is down, and a restart would not bring it back.
        if self._lag.problem:
            self._kafka_down_at = time.monotonic()
        is_excused = self.is_stopping or (self._kafka_down_at and time.monotonic() - self._kafka_down_at < limit)
        culprit = None if is_excused else watchdog.stuck(limit)
        return culprit and f"{culprit} has made no progress for {limit}"

    def _record(self) -> None:
        now, cpu_seconds = round(time.time()), time.process_time()
        metrics.CPU_SECONDS.inc(cpu_seconds - self._cpu_seconds)
        self._cpu_seconds = cpu_seconds
        history = {second: work for second, work in self._history.items() if 0 < now - second <= CHART_SECONDS + 5}
        if now in self._history:  # The work is left for the next second.
            history[now] = self._history[now]
        elif tallies := metrics.take_tallies():
            history[now] = tallies
        self._history = history
        if (stuck := self._stuck()) != self._news and stuck:
            log.error("The worker needs a restart: %s", stuck)
        self._news = stuck
        if self.sibling and not stuck:  # The supervisor takes silence as its cue.
            draft = self.sibling.report_file.with_suffix(".draft")
            with suppress(FileNotFoundError):  # An orphan's siblings remove the folder.
                draft.write_bytes(msgspec.msgpack.encode(self.report()))
                draft.replace(self.sibling.report_file)

    def _repeat(self, step: Callable[[], None], seconds: float) -> None:
        threading.Thread(target=self._loop, args=(step, seconds), name="monitor", daemon=True).start()

    def _loop(self, step: Callable[[], None], seconds: float) -> None:
        # Steps keep to the clock, so that all processes cut their history at the same moments.
        while not self._closed.wait(seconds - time.time() % seconds):
            try:
                step()
            except SetupError:
                pass  # The worker's own clients meet it too, and stop it.
            except Exception:
                log.exception("The monitor failed, and will try again")
