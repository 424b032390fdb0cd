"""Opens partitions: decides whether a commit is about the log that is there now, and what is new to the group.

- A commit from before its topic was created again is void.
- A partition without a commit begins where its route says. But one that was added since the group began, or whose
  topic was created again, holds nothing that could be history to the group, whether or not a worker was running then.
"""

import logging
import zlib
from collections.abc import Mapping
from itertools import islice

import msgspec
from confluent_kafka import KafkaError, KafkaException

from inferstream.config.kafka import KafkaConfig
from inferstream.streams.checkpoint import Checkpoint, Context
from inferstream.streams.group import look_up_commits
from inferstream.streams.partition import Partition, PartitionKey, Route
from inferstream.streams.topics import Topics

log = logging.getLogger(__name__)

_MOST_OTHER_IDS, _MOST_FORMAT_BYTES = 32, 600
"""They share a commit's metadata with its backlogs."""


class Origins:
    """It is used by one thread only. Its methods may raise `KafkaException`, and can then be called again."""

    def __init__(self, kafka: KafkaConfig, routes: Mapping[str, Route], topics: Topics) -> None:
        self._kafka, self._routes, self._topics = kafka, routes, topics
        self._at_start = {topic: topics[topic] for topic in routes}
        self._skipping = [topic for topic, route in routes.items() if route.skips_history]
        self._cluster: int | None = None
        self._old_partitions: dict[str, int] | None = None

    def id_of(self, topic: str) -> int | None:
        """As the broker gives it now; None if the topic does not exist."""
        self._topics.forget(topic, older_than=0.05)
        return self._topics[topic].id

    def open(self, key: PartitionKey, checkpoint: Checkpoint | None) -> Partition:
        """`checkpoint` is the group's last commit, if it has one."""
        (topic, number), route = key, self._routes[key[0]]
        context = self._context(topic)
        if checkpoint and checkpoint.context and self._is_other(checkpoint.context, checkpoint.context.topic_id, topic):
            log.warning("The topic %s was deleted and created again; partition %d is read anew", topic, number)
            checkpoint = None
        checkpoint = checkpoint or Checkpoint(route.start(number, number >= context.old_partitions))
        return Partition(key, route, checkpoint, context)

    def _context(self, topic: str) -> Context:
        if self._cluster is None:
            self._cluster = self._topics.cluster_id(topic)
        topic_id, models = self.id_of(topic), self._routes[topic].models
        if topic_id is None:
            raise KafkaException(KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART, f"the topic {topic} does not exist"))
        if self._old_partitions is None:
            self._old_partitions = self._count_old_partitions() if self._skipping else {}
        others = islice((other for other in self._skipping if other != topic), _MOST_OTHER_IDS)
        return Context(
            self._cluster,
            topic_id,
            self._old_partitions.get(topic, 0) if topic_id == self._at_start[topic].id else 0,
            models if len(msgspec.msgpack.encode(models)) <= _MOST_FORMAT_BYTES else None,
            {_digest(other): self._at_start[other].id for other in others},
        )

    def _count_old_partitions(self) -> dict[str, int]:
        keys = [(topic, number) for topic, facts in self._at_start.items() for number in range(facts.partitions)]
        commits = {key: found for key, found in look_up_commits(self._kafka, keys, stable=False).items() if found}
        return {topic: self._count(topic, commits) for topic in self._skipping}

    def _count(self, topic: str, commits: Mapping[PartitionKey, Checkpoint]) -> int:
        own = {number: checkpoint.context for (name, number), checkpoint in commits.items() if name == topic}
        if contexts := list(filter(None, own.values())):
            return min(0 if self._is_other(each, each.topic_id, topic) else each.old_partitions for each in contexts)
        if own:  # Version 0.2.0, or an operator, has set an offset for each partition that there was.
            return max(own) + 1
        others = filter(None, (checkpoint.context for checkpoint in commits.values()))
        if any(self._is_other(each, each.other_ids.get(_digest(topic)), topic) for each in others):
            return 0
        return self._at_start[topic].partitions

    def _is_other(self, context: Context, topic_id: int | None, topic: str) -> bool:
        """Ids say nothing if the offsets were copied from another cluster, along with its topics."""
        now = self._topics[topic].id
        return context.cluster == self._cluster and None not in (topic_id, now) and topic_id != now


def _digest(topic: str) -> int:
    return zlib.crc32(topic.encode())
