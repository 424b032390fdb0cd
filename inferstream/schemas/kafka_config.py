"""The `[kafka]` table of the configuration: one set of settings for every client of the cluster."""

from typing import Any, Literal

from msgspec import Struct, field

from inferstream.schemas.units import Duration


class KafkaConfig(Struct, frozen=True, kw_only=True):
    """The cluster, and this worker's place in it."""

    bootstrap_servers: list[str] = field(default_factory=lambda: ["127.0.0.1:9092"])
    """Brokers to ask for the rest of the cluster."""
    group: str = "inferstream"
    """The consumer group. Workers that share it share the requests."""
    group_protocol: Literal["classic", "consumer"] = "classic"
    """`consumer` is the protocol that Kafka 4 added; the broker then sets the session timeout."""
    delivery: Literal["at_least_once", "exactly_once"] = "at_least_once"
    """With `exactly_once`, replies, dead letters and offsets commit in one transaction."""
    session_timeout: Duration = Duration(45)
    """How long a crashed worker keeps its partitions."""

    def confluent_options(self) -> dict[str, Any]:
        """What any confluent-kafka client needs to reach the cluster."""
        return {"bootstrap.servers": ",".join(self.bootstrap_servers), "client.id": "inferstream"}

    def kafka_python_options(self) -> dict[str, Any]:
        """What any kafka-python client needs to reach the cluster."""
        return {"bootstrap_servers": ",".join(self.bootstrap_servers).split(","), "client_id": "inferstream"}
