"""Two changes of the cluster that librdkafka would not tell us of.

- A topic that was deleted and created again has a new id. A consumer goes on in it at the old offset.
- Once no broker has an address that a client knows, that client is lost: it is not allowed to bootstrap again, since
  that can hang. So the worker replaces its clients.
"""

import logging
import threading
import time
from collections.abc import Collection

from confluent_kafka import KafkaError, KafkaException, TopicCollection

from inferstream.config.kafka import KafkaConfig
from inferstream.streams.admin import Admin
from inferstream.streams.clients import note_accepted
from inferstream.streams.topics import id_of

log = logging.getLogger(__name__)

_LOOK_SECONDS, _RECENT_SECONDS = 0.25, 0.45
"""The fetcher pauses for longer after an error, so a recent look shows a deletion before it reads the new topic."""
_BROKERS_SECONDS, _REQUEST_SECONDS, _CONFIRM_SECONDS = 2, 3, 1


class ClusterWatch:
    """One thread calls `run`, and any other may read it."""

    def __init__(self, kafka: KafkaConfig, topics: Collection[str]) -> None:
        self.ids: dict[str, int | None] = {}
        """Of the topics, as last seen. One that does not exist has None."""
        self.moves = 0
        """How often all brokers have changed their addresses. A client from before a move must be replaced."""
        self._kafka, self._admin, self._topics = kafka, Admin(kafka), list(topics)
        self._addresses: set[str] = set()
        self._seen_at = self._missed_at = self._listed_at = -1.0
        self._news, self._wanted = threading.Condition(), threading.Event()
        self._is_stopping = False

    def run(self) -> None:
        while not self._is_stopping:
            self._wanted.clear()
            try:
                self._look()
            except KafkaException as error:
                log.debug("Cannot describe the cluster: %s", error.args[0].str())
            self._wanted.wait(_LOOK_SECONDS)

    def stop(self) -> None:
        self._is_stopping = True
        self._wanted.set()

    def confirm(self, since: float) -> None:
        """Waits a moment, if need be, until `ids` are recent and from after the monotonic time `since`."""
        since = max(since, time.monotonic() - _RECENT_SECONDS)
        if self._missed_at <= self._seen_at < since:
            self._wanted.set()
            with self._news:
                if not self._news.wait_for(lambda: self._seen_at >= since, _CONFIRM_SECONDS):
                    self._missed_at = since

    def _look(self) -> None:
        began, ids = time.monotonic(), dict[str, int | None]()
        described = self._admin.client.describe_topics(TopicCollection(self._topics), request_timeout=_REQUEST_SECONDS)
        for topic, answer in described.items():
            try:
                ids[topic] = id_of(self._admin.result(answer))
            except KafkaException as error:
                if error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise
                ids[topic] = None
        note_accepted(self._kafka)
        with self._news:
            self.ids, self._seen_at = ids, began
            self._news.notify_all()
        if began - self._listed_at > _BROKERS_SECONDS:
            self._list_brokers()
            self._listed_at = began

    def _list_brokers(self) -> None:
        brokers = self._admin.client.list_topics(self._topics[0], timeout=_REQUEST_SECONDS).brokers.values()
        if addresses := {f"{broker.host}:{broker.port}" for broker in brokers}:
            if self._addresses and self._addresses.isdisjoint(addresses):
                log.warning("No broker is at an address that this worker knew; connecting anew")
                self.moves += 1
            self._addresses = addresses
