"""The cluster, the topics, the group and transactions, with this configuration's credentials."""

import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer, TopicCollection
from confluent_kafka.admin import AclOperation, AdminClient, ConfigResource, ResourceType

from inferstream.config.connection_errors import is_silence, kafka_obstacle, knock, why_kafka_fails
from inferstream.config.kafka import KafkaConfig
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.streams.clients import client_options, consumer_options, result_of
from inferstream.streams.partition import Route
from inferstream.streams.topics import COMPACTED
from inferstream.tools.doctor.findings import Finding, counted, fault, ok, warning

_PATIENCE_SECONDS = 8
_QUIET = {"log_level": 0}


def check_kafka(config: Config, routes: Mapping[str, Route]) -> Iterator[Finding]:
    kafka = config.kafka
    try:
        consumer_options(kafka, {})  # Some raw options are wrong only for a consumer.
        # A client would take until its time-out to say less.
        if all(kafka_obstacle(kafka, server) for server in kafka.servers):
            raise SetupError(why_kafka_fails(kafka))
        cluster = _Cluster(config, routes)
        yield from cluster.check_brokers()
        yield from cluster.check_topics()
        yield from cluster.check_group()
        if kafka.delivery == "exactly_once":
            yield _check_transactions(kafka)
    except SetupError as refusal:
        yield fault("kafka", refusal)
    except KafkaException as exception:
        answer = f"{exception.args[0].name()}: {exception.args[0].str()}; see the broker's log"
        yield fault("kafka", why_kafka_fails(kafka) if is_silence(exception) else answer)


class _Cluster:
    def __init__(self, config: Config, routes: Mapping[str, Route]) -> None:
        self._config, self._routes = config, routes
        self._written = {topic for route in routes.values() for format in route.formats for topic in format.topics}
        self._admin = AdminClient(client_options(config.kafka, _QUIET | {"allow.auto.create.topics": False}))
        self._limits: dict[str, int] = {}

    def check_brokers(self) -> Iterator[Finding]:
        kafka = self._config.kafka
        topic = self._config.topics.replies
        try:
            self._wait(knock(self._admin, topic, _PATIENCE_SECONDS))
        except KafkaException as exception:
            if is_silence(exception):
                raise
        brokers = self._admin.list_topics(topic, timeout=_PATIENCE_SECONDS).brokers.values()
        login = f", {kafka.sasl.mechanism}" if kafka.sasl else ""
        security = ("TLS" if kafka.tls_in_use else "no TLS") + login
        yield ok("kafka", f"{counted(len(brokers), 'broker')} at {', '.join(kafka.servers)}; {security}")
        if kafka.sasl and not kafka.tls_in_use:
            yield warning("kafka", "the login crosses the network unencrypted; use a listener with TLS")
        for broker in brokers:
            address = f"[{broker.host}]:{broker.port}" if ":" in str(broker.host) else f"{broker.host}:{broker.port}"
            if address not in kafka.servers and (found := kafka_obstacle(kafka, address)):
                problem = found.text.partition("; ")[0]
                yield fault(f"broker {broker.id}", f"{address} {problem}; check its `advertised.listeners`")

    def check_topics(self) -> Iterator[Finding]:
        names = [*self._routes, *sorted(self._written - self._routes.keys())]
        if not names:
            return
        described = self._admin.describe_topics(
            TopicCollection(names), include_authorized_operations=True, request_timeout=_PATIENCE_SECONDS
        )
        for name in names:
            try:
                yield from self._check_topic(name, self._wait(described[name]))
            except KafkaException as exception:
                yield self._explain(name, exception)
        for name, route in self._routes.items():
            for letters in {format.dead_letters for format in route.formats if format.keeps_dead_bytes}:
                if 0 < self._limits.get(letters, 0) < self._limits.get(name, 0):
                    yield warning(
                        f"topic {letters}",
                        f"it takes smaller records than {name}, so a large request's dead letter will only point at "
                        f"it; set its max.message.bytes to {self._limits[name] + 16_384}",
                    )

    def check_group(self) -> Iterator[Finding]:
        name = self._config.kafka.group
        subject, denied = f"group {name}", "it may not be joined; grant Read on it"
        try:
            group = self._describe_group(name)
        except TimeoutError:
            yield fault(subject, "its coordinator does not answer; check that all brokers are up and in reach")
            return
        except KafkaException as exception:
            if exception.args[0].code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                yield fault(subject, denied)
            elif exception.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
                yield ok(subject, "0 members")
            else:
                raise
            return
        held = {place.topic for member in group.members for place in member.assignment.topic_partitions}
        if not _allows(group.authorized_operations, AclOperation.READ):
            yield fault(subject, denied)
        elif foreign := sorted(held - self._routes.keys()):
            yield warning(subject, f"its members also read {', '.join(foreign)}; give each deployment its own group")
        else:
            yield ok(subject, counted(len(group.members), "member"))

    def _describe_group(self, name: str) -> Any:
        """A new cluster sets up its coordinators when it is first asked for one."""
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        while True:
            # librdkafka aborts the process if its own time-out ends this call, so ours must come first.
            asked = self._admin.describe_consumer_groups(
                [name], include_authorized_operations=True, request_timeout=3600
            )
            try:
                return asked[name].result(_PATIENCE_SECONDS)
            except KafkaException as exception:
                if "COORDINATOR" not in exception.args[0].name() or time.monotonic() > give_up_at:
                    raise
            time.sleep(0.1)

    def _check_topic(self, name: str, topic: Any) -> Iterator[Finding]:
        subject, settings = f"topic {name}", self._settings(name)
        lacking = [
            right
            for right, operation in self._rights(name).items()
            if not _allows(topic.authorized_operations, operation) or (right == "DescribeConfigs" and not settings)
        ]
        findings = [fault(subject, f"rights are missing; grant {' and '.join(lacking)} on it")] if lacking else []
        needed = int(settings.get("min.insync.replicas", 1)) if name in self._written else 1
        # Since Kafka 4, a partition with fewer replicas than that needs only all of them.
        if ailing := [p.id for p in topic.partitions if not p.leader or len(p.isr) < min(needed, len(p.replicas))]:
            findings.append(
                fault(subject, f"partitions {ailing} have too few replicas in sync; bring their brokers up")
            )
        if "compact" in settings.get("cleanup.policy", "") and name in self._config.uncompacted_topics:
            findings.append(fault(subject, f"it {COMPACTED}"))
        facts = counted(len(topic.partitions), "partition")
        if settings:
            limit = self._limits[name] = int(settings["max.message.bytes"])
            facts += f", records up to {limit:,} bytes"
            if name in self._routes and limit > self._config.limits.record:
                findings.append(warning(subject, f"it takes {limit:,} bytes, more than `limits.record`; raise that"))
            if name in self._written and limit < 4096:
                remedy = "raise its max.message.bytes"
                findings.append(fault(subject, f"it takes {limit} bytes, too few for some error events; {remedy}"))
        yield from findings or [ok(subject, facts)]

    def _explain(self, name: str, exception: KafkaException) -> Finding:
        subject, code = f"topic {name}", exception.args[0].code()
        if code == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return fault(subject, f"rights are missing; grant {' and '.join(self._rights(name))} on it")
        if code == KafkaError.TOPIC_EXCEPTION:
            return fault(subject, "that is no valid name; use letters, digits, dots, dashes and underscores")
        if code != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise exception
        if self._config.topics.create:
            return warning(subject, "it does not exist yet; the worker will create it, if it has the right Create")
        return fault(subject, "it does not exist; create it, or set `create = true` under [topics]")

    def _rights(self, name: str) -> dict[str, AclOperation]:
        to_write = {"Write": AclOperation.WRITE, "DescribeConfigs": AclOperation.DESCRIBE_CONFIGS}
        return ({"Read": AclOperation.READ} if name in self._routes else {}) | (
            to_write if name in self._written else {}
        )

    def _settings(self, name: str) -> dict[str, str]:
        """Empty if they may not be read."""
        resource = ConfigResource(ResourceType.TOPIC, name)
        try:
            entries = self._wait(self._admin.describe_configs([resource], request_timeout=_PATIENCE_SECONDS)[resource])
        except KafkaException as exception:
            if exception.args[0].code() != KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise
            return {}
        return {key: entry.value for key, entry in entries.items()}

    def _wait(self, future: Future[Any]) -> Any:
        return result_of(self._admin, future)


def _allows(operations: Collection[AclOperation] | None, wanted: AclOperation) -> bool:
    """A broker that does not list the operations is given the benefit of the doubt."""
    return not operations or wanted in operations or AclOperation.ALL in operations


def _check_transactions(kafka: KafkaConfig) -> Finding:
    """An id like a worker's, but new, so that none is fenced."""
    options = {"transactional.id": f"{kafka.group}-{uuid.uuid4()}", "transaction.timeout.ms": 10_000}
    try:
        Producer(client_options(kafka, _QUIET | options)).init_transactions(_PATIENCE_SECONDS)
    except KafkaException as exception:
        error = exception.args[0]
        if error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            return fault("transactions", f"they are refused; grant Write on the transactional ids {kafka.group}-*")
        remedy = "check that the cluster has as many brokers as its transaction.state.log.replication.factor"
        return fault("transactions", f"{error.str()}; {remedy}")
    return ok("transactions", "they can be started")
