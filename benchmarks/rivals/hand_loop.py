"""A hand-written, at-least-once batch loop on confluent-kafka: no framework, and the fastest rival."""

import time

from confluent_kafka import Consumer, Producer
from work import BATCH, BOOTSTRAP, GROUP, REPLIES, REQUESTS, answer

consumer = Consumer(
    {
        "bootstrap.servers": BOOTSTRAP,
        "group.id": GROUP,
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "fetch.queue.backoff.ms": 10,
    }
)
producer = Producer(
    {
        "bootstrap.servers": BOOTSTRAP,
        "enable.idempotence": True,
        "delivery.report.only.error": True,
        "queue.buffering.max.messages": 1_000_000,
    }
)
consumer.subscribe([REQUESTS])
committed_at = time.monotonic()
while True:
    if messages := consumer.consume(BATCH, 0.005):
        for message, value in zip(messages, answer([m.value() for m in messages]), strict=True):
            producer.produce(REPLIES, value, message.key(), headers=message.headers())
        if time.monotonic() - committed_at > 1:
            producer.flush()
            consumer.commit()
            committed_at = time.monotonic()
