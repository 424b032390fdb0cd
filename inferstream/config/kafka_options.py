"""Which of librdkafka's options `[kafka.options]` may set."""

import re
from fnmatch import fnmatchcase
from typing import Any

from inferstream.schemas.units import Secret

REFUSED = {
    "an offset may be committed only once its reply is safe": (
        "acks request.required.acks enable.auto.commit auto.commit.enable enable.auto.offset.store "
        "delivery.report.only.error"
    ),
    "replies could be repeated or reordered": (
        "enable.idempotence enable.gapless.guarantee max.in.flight* queuing.strategy"
    ),
    "an outage would fail replies": "retries message.send.max.retries message.timeout.ms delivery.timeout.ms",
    "a client could hang after an outage": "metadata.recovery.strategy",
    "requests could be skipped unnoticed": "auto.offset.reset enable.partition.eof",
    "aborted requests would be answered": "isolation.level",
    "partitions must change hands one by one, between members with ids of their own": (
        "partition.assignment.strategy group.instance.id group.protocol.type"
    ),
    "it follows from `limits.memory`, which would no longer hold": (
        "fetch.max.bytes max.partition.fetch.bytes fetch.message.max.bytes queued.* queue.buffering.max.messages "
        "queue.buffering.max.kbytes statistics.interval.ms"
    ),
    "it follows from each topic's size limit, and one large record could fail others": (
        "batch.size message.max.bytes receive.message.max.bytes"
    ),
    "a caller could create topics; use `topics.create`": "allow.auto.create.topics",
    "use `kafka.bootstrap_servers`": "bootstrap.servers metadata.broker.list",
    "use `kafka.group`": "group.id",
    "use `kafka.group_protocol`": "group.protocol",
    "use `kafka.session_timeout`": "session.timeout.ms",
    "use `kafka.delivery`": "transactional.id",
    "use `kafka.tls` and `kafka.sasl`, which serve every client": (
        "security.protocol sasl.* enable.sasl.* enable.ssl.* ssl.ca.* ssl.certificate.* ssl.key* ssl.endpoint.*"
    ),
    "it takes a Python object": "*.cb logger on.delivery on.commit default.topic.config",
}
"""For each reason, the patterns of the options that are refused for it."""

_AS_OURS = {
    "acks": ("all", "-1"),
    "enable.idempotence": ("true",),
    "enable.auto.commit": ("false",),
    "isolation.level": ("read_committed",),
}
IN_KAFKA_PYTHON = {
    "client.id": "client_id",
    "client.dns.lookup": "client_dns_lookup",
    "connections.max.idle.ms": "connections_max_idle_ms",
    "reconnect.backoff.ms": "reconnect_backoff_ms",
    "reconnect.backoff.max.ms": "reconnect_backoff_max_ms",
    "socket.connection.setup.timeout.ms": "bootstrap_timeout_ms",
    "socket.receive.buffer.bytes": "receive_buffer_bytes",
    "socket.send.buffer.bytes": "send_buffer_bytes",
}


def vet(options: dict[str, Any]) -> dict[str, Any]:
    """Gives `options` in librdkafka's spelling. Raises ValueError for one that would break a promise."""
    vetted = {}
    for given, value in options.items():
        name = given if given == "log_level" else given.lower().replace("_", ".")  # A variable's name has no dots.
        if str(value).lower() in _AS_OURS.get(name, ()):
            continue
        for reason, patterns in REFUSED.items():
            # librdkafka also knows each of its topic options as topic.NAME.
            if any(fnmatchcase(name.removeprefix("topic."), pattern) for pattern in patterns.split()):
                raise ValueError(f"`options` may not set {name}: {reason}")
        is_secret = re.search("password|passphrase|secret|token|jaas", name)
        vetted[name] = Secret(value) if is_secret else str(value) if isinstance(value, str) else value
    return vetted
