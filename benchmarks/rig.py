"""One real broker and one real Triton, and the topics and models that a case needs on them."""

import filecmp
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import confluent_kafka as kafka
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec
from tritonclient.grpc import InferenceServerClient

from benchmarks import engines
from inferstream.local.kafka import Kafka
from inferstream.local.triton import Triton

LARGEST_RECORD = 16 * 2**20


class Record(NamedTuple):
    value: bytes
    key: bytes
    headers: list[tuple[str, bytes]]


@dataclass(frozen=True)
class Model:
    """A Triton model that runs the function `engine` of engines.py. Tensors are name: (datatype, dims)."""

    name: str
    engine: str
    max_batch: int
    inputs: Mapping[str, tuple[str, list[int]]] = field(hash=False)
    outputs: Mapping[str, tuple[str, list[int]]] = field(hash=False)

    @property
    def pbtxt(self) -> str:
        lines = [f'backend: "python" max_batch_size: {self.max_batch}']
        lines += [f'parameters {{ key: "engine" value {{ string_value: "{self.engine}" }} }}']
        for kind, tensors in ("input", self.inputs), ("output", self.outputs):
            lines += [f'{kind} {{ name: "{n}" data_type: TYPE_{t} dims: {dims} }}' for n, (t, dims) in tensors.items()]
        return "\n".join(lines)


class Rig:
    """The servers whose addresses `serve` left in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.bootstrap, self.triton = json.loads((folder / "addresses.json").read_text())
        self.admin = AdminClient({"bootstrap.servers": self.bootstrap})

    def load(self, model: Model) -> None:
        """Loads it, unless an earlier run on these servers has loaded the same code."""
        folder = self.folder / "models" / model.name
        with InferenceServerClient(self.triton) as client:
            if not (client.is_model_ready(model.name) and filecmp.cmp(engines.__file__, folder / "1/model.py")):
                (folder / "1").mkdir(parents=True, exist_ok=True)
                shutil.copy(engines.__file__, folder / "1/model.py")
                (folder / "config.pbtxt").write_text(model.pbtxt)
                client.load_model(model.name)

    @contextmanager
    def topics(self, *names: str, partitions: int = 4, retention: int = -1) -> Iterator[None]:
        """Topics whose records carry the time at which the broker appended them, and are kept for `retention` ms."""
        config = {"message.timestamp.type": "LogAppendTime", "max.message.bytes": str(LARGEST_RECORD)}
        config |= {"retention.ms": str(retention), "segment.bytes": str(2**27), "file.delete.delay.ms": "0"}
        for created in self.admin.create_topics([NewTopic(n, partitions, config=config) for n in names]).values():
            created.result()
        try:
            self._wait_for_leaders(names, partitions)
            yield
        finally:
            for deleted in self.admin.delete_topics(list(names)).values():
                deleted.result()

    def producer(self, **options: object) -> kafka.Producer:
        defaults = {"bootstrap.servers": self.bootstrap, "enable.idempotence": True, "log_level": 3}
        return kafka.Producer({**defaults, "message.max.bytes": LARGEST_RECORD, **options})

    def fill(self, topic: str, records: Iterable[Record], compression: str = "none") -> None:
        producer = self.producer(**{"compression.type": compression, "delivery.report.only.error": True})
        for number, (value, key, headers) in enumerate(records):
            producer.produce(topic, value, key, headers=headers)
            if number % max(1, 50_000_000 // (len(value) + 1000)) == 0:
                producer.flush()
        producer.flush()

    def count(self, topics: Sequence[str], partitions: int) -> int:
        """The sum of the end offsets, which costs the broker far less than a consumer would."""
        ends = {kafka.TopicPartition(t, p): OffsetSpec.latest() for t in topics for p in range(partitions)}
        return sum(end.result().offset for end in self.admin.list_offsets(ends).values())

    def _wait_for_leaders(self, topics: Sequence[str], partitions: int) -> None:
        for _ in range(300):
            # A client remembers that a topic was unknown, so ask for no offsets before the broker lists it.
            if self.admin.list_topics(timeout=30).topics.keys() >= set(topics):
                with suppress(kafka.KafkaException):
                    self.count(topics, partitions)
                    return
            time.sleep(0.1)
        raise TimeoutError(f"{topics[0]} has no leader")

    def read(self, topics: Sequence[str], partitions: int = 4) -> Iterator[kafka.Message]:
        """Every committed record."""
        options = {"enable.partition.eof": True, "fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 10}
        consumer = kafka.Consumer({"bootstrap.servers": self.bootstrap, "group.id": unique("reader"), **options})
        unread = {(topic, partition) for topic in topics for partition in range(partitions)}
        consumer.assign([kafka.TopicPartition(*place, kafka.OFFSET_BEGINNING) for place in unread])
        try:
            while unread:
                for message in consumer.consume(10_000, 0.05):
                    if not (error := message.error()):
                        yield message
                    elif error.code() == kafka.KafkaError._PARTITION_EOF:
                        unread.discard((message.topic(), message.partition()))
                    else:
                        raise kafka.KafkaException(error)
        finally:
            consumer.close()


def unique(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


@contextmanager
def serve() -> Iterator[Path]:
    """Starts both servers, and gives the folder that a `Rig` needs."""
    with TemporaryDirectory(prefix="inferstream-benchmarks-") as scratch:
        folder = Path(scratch)
        (folder / "models").mkdir()
        prompt_deletion = {"log.segment.delete.delay.ms": "0", "log.retention.check.interval.ms": "10000"}
        broker = Kafka(folder / "kafka", full_jit=True, properties=prompt_deletion)
        triton = Triton(folder / "models", log=folder / "triton.log")
        with patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):  # idle BLAS threads spin on the workers' cores
            triton.launch()
        with triton, broker:
            (folder / "addresses.json").write_text(json.dumps([broker.bootstrap_servers, triton.url]))
            _warm_up(Rig(folder))
            yield folder


def _warm_up(rig: Rig) -> None:
    """Many small writes and reads, so that the broker has compiled its hot paths before the first contender runs."""
    with rig.topics("warm-up"):
        producer = rig.producer(**{"batch.num.messages": 25, "linger.ms": 0, "queue.buffering.max.messages": 10**6})
        for number in range(300_000):
            producer.produce("warm-up", bytes(200), b"%d" % number, headers=[("caller", b"warm-up")])
        producer.flush()
        for _ in rig.read(["warm-up"]):
            pass
