"""Replies in. A client has all of its replies sent to one partition, and reads that alone, outside any group.

So it parses only a share of the replies of others, is not disturbed when they come and go, and is not affected by
partitions that are added.
"""

import threading
from typing import Any

from kafka import KafkaConsumer, TopicPartition
from kafka.errors import RetriableError

from inferstream.client.transport import Transport, log

CORRELATION_HEADER = "kafka_correlationId"  # Spring Kafka's

Place = tuple[str, int]


class Listener:
    def __init__(self, options: dict[str, Any], own: Place, refusals: list[Place], transport: Transport) -> None:
        """Returns once no later reply can be missed. `refusals` are read until a reply proves that `own` is allowed."""
        self.has_heard = False
        self._own, self._transport = TopicPartition(*own), transport
        self._refusals = [TopicPartition(*place) for place in refusals]
        self._stopping = threading.Event()
        self._consumer = KafkaConsumer(
            **options,
            isolation_level="read_committed",
            auto_offset_reset="earliest",  # for when retention has passed us
            allow_auto_create_topics=False,
            enable_auto_commit=False,
            metrics_enabled=False,
            enable_incremental_fetch_sessions=False,  # They pay only for many partitions.
            max_poll_records=5000,
            retry_backoff_ms=10,  # `poll` sleeps this long if a fetch completes just as it begins.
        )
        try:
            self._consumer.assign([self._own, *self._refusals])
            for partition, end in self._consumer.end_offsets([self._own, *self._refusals], 10_000).items():
                self._consumer.seek(partition, end)
        except BaseException:
            self._consumer.close()
            raise
        threading.Thread(target=self._run, name="inferstream-replies", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._poll()
            except Exception as error:
                self._recover(error)
        self._consumer.close()

    def _poll(self) -> None:
        receive = self._transport.receive
        for partition, records in self._consumer.poll(200).items():
            for record in records:
                for name, token in record.headers:
                    if name == CORRELATION_HEADER and receive(token, record.value or b""):
                        self.has_heard = self.has_heard or partition == self._own
        if self.has_heard and self._refusals:
            self._stop_watching()

    def _recover(self, error: Exception) -> None:
        if self._refusals:  # We need not be allowed to read the default topic.
            self._stop_watching()
        else:
            log.warning("Cannot read the replies on %s: %s", self._own.topic, error)
            if not isinstance(error, RetriableError):
                self._transport.fail_all(f"cannot read the replies on {self._own.topic}: {error}")
            self._stopping.wait(0.5)

    def _stop_watching(self) -> None:
        self._consumer.pause(*self._refusals)
        self._refusals = []
