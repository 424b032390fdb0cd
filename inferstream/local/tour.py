"""What the demo asks. It talks to the worker as any producer would: with kafka-python and MessagePack."""

from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from kafka import KafkaConsumer, KafkaProducer, TopicPartition

from inferstream.errors import SetupError
from inferstream.local.models import photographs
from inferstream.schemas.config import Config

Message = dict[str, Any]

QUESTIONS = "I forgot my password", "Where is my parcel?", "I want my money back"
ARTICLES = (
    "Track an order that has been shipped",
    "Request a refund for a purchase",
    "Change the language of the app",
    "Recover access to your account",
    "Talk to our sales team",
)
MISTAKE = {"id": "typo", "model": "resnett", "input": {"image": b""}}


@dataclass(frozen=True)
class Tour:
    classes: dict[str, list[Message]]
    """The best categories of each photograph, with their scores."""
    matches: dict[str, tuple[str, float]]
    """The nearest article to each question, and the cosine between them."""
    error_event: Message
    dead_letter: bytes
    requests: int


def take_tour(config: Config) -> Tour:
    pictures = [
        {"id": path.name, "model": "resnet", "input": {"image": path.read_bytes()}, "params": {"top_k": 3}}
        for path in photographs()
    ]
    sentences = [{"id": text, "model": "minilm", "input": {"text": text}} for text in QUESTIONS + ARTICLES]
    requests = [*pictures, MISTAKE, *sentences]

    with closing(KafkaProducer(**config.kafka.kafka_python_options())) as producer:
        for request in requests:
            producer.send(config.topics.requests[0], msgspec.msgpack.encode(request))
    records = _read(config, config.topics.replies, len(requests))
    replies = {reply["id"]: reply for reply in map(msgspec.msgpack.decode, records)}

    def output(id: Any) -> Any:
        if replies[id]["status"] != "ok":
            raise SetupError(f"the request {id!r} failed: {replies[id]['error']['message']}")
        return replies[id]["output"]

    def vectors(texts: tuple[str, ...]) -> Any:
        return np.stack([np.frombuffer(output(text)["embedding"]["data"], "<f4") for text in texts])

    cosines = vectors(QUESTIONS) @ vectors(ARTICLES).T  # the model's vectors have length 1
    return Tour(
        classes={path.name: output(path.name)["top"] for path in photographs()},
        matches={
            text: (ARTICLES[row.argmax()], float(row.max())) for text, row in zip(QUESTIONS, cosines, strict=True)
        },
        error_event=replies[MISTAKE["id"]],
        dead_letter=_read(config, config.topics.dead_letters, 1)[0],
        requests=len(requests),
    )


def _read(config: Config, topic: str, count: int, timeout: int = 60) -> list[bytes]:
    """The first `count` values of a topic."""
    options = {"auto_offset_reset": "earliest", "isolation_level": "read_committed", "fetch_max_wait_ms": 50}
    with closing(
        KafkaConsumer(**config.kafka.kafka_python_options(), **options, consumer_timeout_ms=timeout * 1000)
    ) as consumer:
        consumer.assign([TopicPartition(topic, partition) for partition in range(config.topics.partitions)])
        values = [record.value for record in islice(consumer, count)]
    if len(values) < count:
        raise SetupError(f"only {len(values)} of {count} records reached {topic} within {timeout} s")
    return values
