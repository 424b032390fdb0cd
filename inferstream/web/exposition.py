"""`/metrics`: the counters of all processes, and gauges made from their reports."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from inferstream.schemas.report import Report
from inferstream.web.monitor import Monitor
from inferstream.web.summary import merge_memory, merge_models, merge_partitions, merge_servers


def render(monitor: Monitor) -> bytes:
    return generate_latest(_Everything(monitor))


class _Everything(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        sibling, reports = self._monitor.sibling, self._monitor.reports()
        counters = MultiProcessCollector(None, str(sibling.folder)) if sibling else REGISTRY  # type: ignore[no-untyped-call]
        for family in counters.collect():
            family.samples = [sample for sample in family.samples if sample.name != f"{family.name}_created"]
            yield family
        yield _gauge("ready", "Whether /readyz says so.", "", {(): not self._monitor.unready(reports)})
        yield from _gauges(reports)


def _gauges(reports: list[Report]) -> Iterator[Metric]:
    models = {(name,): model for name, model in merge_models(reports).items()}
    lags = {(lag.topic, str(lag.partition)): lag for lag in merge_partitions(reports)}
    memory = {(pool,): sizes for pool, sizes in merge_memory(reports).items()}
    servers = {(url,): not problem for url, problem in merge_servers(reports).items()}
    yield _gauge("processes", "Processes that are running.", "", {(): len(reports)})
    yield _gauge("kafka_up", "Whether Kafka is in reach.", "", {(): not any(r.kafka_problem for r in reports)})
    yield _gauge("triton_up", "Whether the server is in reach.", "url", servers)
    yield _gauge("model_up", "Whether it can be called.", "model", {k: not m.problem for k, m in models.items()})
    yield _gauge("waiting", "Requests that wait for a free slot.", "model", {k: m.waiting for k, m in models.items()})
    records, seconds = {k: lag.records for k, lag in lags.items()}, {k: lag.seconds for k, lag in lags.items()}
    yield _gauge("lag_records", "Offsets from the oldest unanswered request to the end.", "topic partition", records)
    yield _gauge("lag_seconds", "The age of the oldest unanswered request.", "topic partition", seconds)
    yield _gauge("budget_used_bytes", "What is held of limits.memory.", "pool", {k: m[0] for k, m in memory.items()})
    yield _gauge("budget_bytes", "The pool's part of limits.memory.", "pool", {k: m[1] for k, m in memory.items()})


def _gauge(name: str, description: str, labels: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"inferstream_{name}", description, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key, value)
    return family
