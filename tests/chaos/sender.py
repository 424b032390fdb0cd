"""Writes the same requests to every deployment, and notes in a few bytes each what the checker needs of them."""

import json
import threading
import time
import zlib
from array import array
from contextlib import contextmanager
from functools import partial
from itertools import islice

import msgpack
from confluent_kafka import Producer

MAIN_TOPIC, RECREATED_TOPIC = "in", "in-recreated"
PATIENT_CLIENT = {"log_level": 0, "reconnect.backoff.max.ms": 200, "metadata.recovery.strategy": "none"}


class Sent:
    """The requests of one deployment. A request's id is its index in each column."""

    def __init__(self):
        self.kinds = []
        self.keys, self.answers, self.checksums = array("H"), array("I"), array("I")
        self.generations = array("H")
        """0 for the main topic; for the one that is re-created, how often it has been made."""
        self.partitions, self.offsets = array("h"), array("i")
        self.ends = {}
        """For each generation and partition, the offset after its last request."""

    def __len__(self):
        return len(self.kinds)

    def add(self, request, value, generation):
        self.kinds.append(request.kind)
        self.keys.append(request.key)
        self.answers.append(request.answer)
        self.checksums.append(zlib.crc32(value))
        self.generations.append(generation)
        self.partitions.append(-1)
        self.offsets.append(-1)

    def written(self, number, partition, offset):
        self.partitions[number], self.offsets[number] = partition, offset
        self.ends[self.log_of(number)] = offset + 1

    def log_of(self, number):
        return self.generations[number], self.partitions[number]


def key_bytes(key):
    return b"%d" % key if key else None


class Sender:
    """`logs` has a `Sent` for the prefix of each deployment's topics. Any thread may send."""

    def __init__(self, bootstrap_servers, logs):
        self.count = 0
        self.due = 0
        """How many requests of the steady stream may be sent by now."""
        self._servers, self._logs = bootstrap_servers, logs
        self._lock, self._errors, self._is_closed = threading.RLock(), [], False
        self._producer = self._connect()

    def send(self, requests):
        for request in requests:
            with self._lock:
                self._produce(self._producer, request, MAIN_TOPIC, 0)

    def send_to_recreated(self, requests, generation):
        """Returns once they are written. A producer of its own knows nothing of the topic's earlier generations."""
        producer = self._connect()
        with self._lock:
            for request in requests:
                self._produce(producer, request, RECREATED_TOPIC, generation)
            self._flush(producer)

    def stream(self, requests, rate):
        """Starts a thread that sends `rate` of them a second, as far as they are `due`."""

        def run():
            sent = 0
            while not self._is_closed or sent < self.due:
                count = min(self.due - sent, int(rate / 20) + 1)
                with self._lock:
                    self.send(islice(requests, count))
                    self._producer.poll(0)
                sent += count
                time.sleep(0.05)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def finish_stream(self):
        self._is_closed = True
        self._thread.join()

    @contextmanager
    def paused(self):
        """Meanwhile all that was sent is written, and the stream waits."""
        with self._lock:
            self._flush(self._producer)
            yield

    def partition_count(self, topic):
        return len(self._producer.list_topics(topic, timeout=30).topics[topic].partitions)

    def _connect(self):
        return Producer(
            {
                "bootstrap.servers": self._servers,
                "enable.idempotence": True,
                **PATIENT_CLIENT,
                "message.max.bytes": 2**23,
                "queue.buffering.max.kbytes": 2**18,
            }
        )

    def _produce(self, producer, request, topic, generation):
        number, kind = self.count, request.kind
        headers = [("n", b"%d" % number), *request.headers]
        for prefix, sent in self._logs.items():
            body = {"id": number, "model": kind.model, **request.fields}
            if kind.reply_to:
                body["reply_to"] = f"{prefix}.{kind.reply_to}"
            value = json.dumps(body, separators=(",", ":")).encode() if request.is_json else msgpack.packb(body)
            sent.add(request, value, generation)
            on_delivery = partial(self._on_delivery, sent, number)
            while True:
                try:
                    producer.produce(
                        f"{prefix}.{topic}", value, key_bytes(request.key), on_delivery=on_delivery, headers=headers
                    )
                    break
                except BufferError:
                    producer.poll(0.1)
        self.count += 1

    def _on_delivery(self, sent, number, error, message):
        if error:
            self._errors.append(error)
        else:
            sent.written(number, message.partition(), message.offset())

    def _flush(self, producer):
        unsent = producer.flush(120)
        assert not unsent, f"Kafka has not taken {unsent} requests"
        assert not self._errors, f"Kafka has refused requests: {self._errors[0]}"
