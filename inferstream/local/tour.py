"""What the demo asks. It talks to the worker as any service would: through the client."""

from dataclasses import dataclass

import numpy as np
from kafka import KafkaConsumer

from inferstream.client import Client, InferenceError, UnknownModel
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.local.models import photographs
from inferstream.schemas.outputs import Category

QUESTIONS = "I forgot my password", "Where is my parcel?", "I want my money back"
ARTICLES = (
    "Track an order that has been shipped",
    "Request a refund for a purchase",
    "Change the language of the app",
    "Recover access to your account",
    "Talk to our sales team",
)
_SECONDS = 60


@dataclass(frozen=True)
class Tour:
    classes: dict[str, list[Category]]
    """The best categories of each photograph, with their scores."""
    matches: dict[str, tuple[str, float]]
    """The nearest article to each question, and the cosine between them."""
    error: InferenceError
    dead_letter: bytes
    requests: int


def take_tour(config: Config) -> Tour:
    with Client(config, timeout=_SECONDS) as client:
        pictures = {path.name: client.submit("resnet", path, params={"top_k": 3}) for path in photographs()}
        mistake = client.submit("resnett", b"")
        try:
            vectors = np.stack([result.output.embedding for result in client.map("minilm", QUESTIONS + ARTICLES)])
            classes = {name: future.result().output.top for name, future in pictures.items()}
        except InferenceError as failure:
            raise SetupError(f"a request to {failure.model} failed: {failure}") from failure
        error = mistake.exception()
    if not isinstance(error, UnknownModel):
        raise SetupError(f"the request to a misspelt model should have failed as unknown_model, but got {error!r}")
    cosines = vectors[: len(QUESTIONS)] @ vectors[len(QUESTIONS) :].T  # the model's vectors have length 1
    return Tour(
        classes=classes,
        matches={
            text: (ARTICLES[row.argmax()], float(row.max())) for text, row in zip(QUESTIONS, cosines, strict=True)
        },
        error=error,
        dead_letter=_first_dead_letter(config),
        requests=len(classes) + len(vectors) + 1,
    )


def _first_dead_letter(config: Config) -> bytes:
    topic = config.topics.dead_letters
    options = {"auto_offset_reset": "earliest", "isolation_level": "read_committed", "fetch_max_wait_ms": 50}
    with KafkaConsumer(topic, **config.kafka.kafka_python_options(), **options) as consumer:
        for records in consumer.poll(_SECONDS * 1000).values():
            return bytes(records[0].value)
    raise SetupError(f"no dead letter reached {topic} within {_SECONDS} s")
