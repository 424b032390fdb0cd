"""Real servers and real worker processes, driven as a user's services would: through kafka-python and msgpack."""

import json
import os
import signal
import sys
import textwrap
import time
import urllib.error
import urllib.request
import uuid
from dataclasses import dataclass

import msgpack
import msgspec
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import NewTopic
from tritonclient.grpc import InferenceServerClient

from inferstream.local.process import Process, free_port

QUICK_GROUPS = {
    "group.consumer.min.session.timeout.ms": "1000",
    "group.consumer.session.timeout.ms": "4000",
    "group.consumer.min.heartbeat.interval.ms": "100",
    "group.consumer.heartbeat.interval.ms": "500",
}
MODEL = """
import os, time
import numpy as np
import triton_python_backend_utils as pb

def run(inputs, folder):
{body}

class TritonPythonModel:
    def initialize(self, args):
        self.folder = args["model_repository"]

    def execute(self, requests):
        responses = []
        for request in requests:
            outputs = run({{tensor.name(): tensor.as_numpy() for tensor in request.inputs()}}, self.folder)
            if isinstance(outputs, pb.TritonError):
                responses.append(pb.InferenceResponse([], outputs))
            else:
                responses.append(pb.InferenceResponse([pb.Tensor(name, out) for name, out in outputs.items()]))
        return responses
"""


def write_model(repository, name, inputs, outputs, body, *, max_batch=8, version=1, config=""):
    """Writes a Python model. `body` gets `inputs` and the model's `folder`, and returns a dict or a `pb.TritonError`.

    `inputs` and `outputs` map names to (datatype, dims), followed by any further settings such as "optional: true".
    A `body` that defines TritonPythonModel is the whole of model.py.
    """

    def tensors(kind, specs):
        return "".join(
            f'{kind} {{ name: "{name}" data_type: TYPE_{datatype.replace("BYTES", "STRING")} dims: {list(dims)} '
            f"{' '.join(more)} }}\n"
            for name, (datatype, dims, *more) in specs.items()
        )

    body = textwrap.dedent(body)
    folder = repository / name / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    is_whole = "class TritonPythonModel" in body
    (folder / "model.py").write_text(body if is_whole else MODEL.format(body=textwrap.indent(body, "    ")))
    (folder.parent / "config.pbtxt").write_text(
        f'backend: "python" max_batch_size: {max_batch}\n{tensors("input", inputs)}{tensors("output", outputs)}{config}'
    )
    return folder.parent


def load_model(triton, name, *model, **options):
    """Loads the model `name`, after writing it if the arguments of `write_model` are given. Returns its folder."""
    if model:
        write_model(triton.repository, name, *model, **options)
    with InferenceServerClient(triton.url) as client:
        client.load_model(name)
    return triton.repository / name


def unload_model(triton, name):
    with InferenceServerClient(triton.url) as client:
        client.unload_model(name)
        wait_for(lambda: not client.is_model_ready(name))


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


@dataclass(slots=True)
class Received:
    """A record of a reply or dead-letter topic."""

    raw: bytes
    key: bytes
    headers: list
    partition: int
    offset: int

    @property
    def is_json(self):
        return self.raw[:1] == b"{"

    @property
    def body(self):
        if self.is_json:
            return json.loads(self.raw.decode(), parse_constant=_refuse_constant)
        return msgpack.unpackb(self.raw, strict_map_key=False)

    def header(self, name):
        return dict(self.headers).get(name)

    def __getitem__(self, field):
        return self.body[field]


class TopicReader:
    """Reads the committed records of a topic from its start."""

    def __init__(self, bootstrap_servers, topic, partitions):
        self.records = []
        self._partitions = [TopicPartition(topic, number) for number in range(partitions)]
        self._consumer = KafkaConsumer(
            bootstrap_servers=bootstrap_servers,
            isolation_level="read_committed",
            auto_offset_reset="earliest",
            fetch_max_wait_ms=50,
            max_poll_records=10_000,
        )
        self._consumer.assign(self._partitions)

    def poll(self):
        for records in self._consumer.poll(50).values():
            self.records += [Received(r.value, r.key, r.headers, r.partition, r.offset) for r in records]
        return self.records

    def catch_up(self):
        ends = self._consumer.end_offsets(self._partitions)
        while any(self._consumer.position(partition) < end for partition, end in ends.items()):
            self.poll()
        return self.records

    def close(self):
        self._consumer.close()


class Worker(Process):
    """`inferstream worker`, with an HTTP port of its own."""

    def __init__(self, config, *arguments, environment=(), program=("-m", "inferstream")):
        self.port = free_port()
        super().__init__(
            "worker",
            [sys.executable, *program, "worker", "--config", config, *arguments],
            config.with_name(f"worker-{self.port}.log"),
            environment={**os.environ, "INFERSTREAM_WEB__PORT": str(self.port), **dict(environment)},
        )

    def get(self, path):
        """The status and text of a page, or (None, "") if the worker does not answer."""
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", timeout=5) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None, ""

    def wait_ready(self):
        self.wait_until(lambda: self.get("/readyz")[0] == 200, 60)
        return self

    def wait_exit(self):
        wait_for(lambda: not self.running)
        return self.returncode

    def send_signal(self, number=signal.SIGTERM):
        os.kill(self.pid, number)


class Service:
    """One deployment: its own topics, group, configuration and workers. `tables` are added to the configuration."""

    def __init__(self, cluster, server, folder, /, *, partitions=1, **tables):
        self.name = f"t{uuid.uuid4().hex[:8]}"
        self.bootstrap_servers = cluster.bootstrap_servers
        self.requests, self.replies_topic, self.dead_topic = (f"{self.name}.{n}" for n in ("in", "out", "dead"))
        self.workers, self._readers, self._partitions, self._unsent = [], {}, {}, []
        defaults = {
            "kafka": {"bootstrap_servers": self.bootstrap_servers, "group": self.name, "session_timeout": "3s"},
            "triton": {"url": server.url},
            "topics": {
                "requests": [self.requests],
                "replies": self.replies_topic,
                "dead_letters": self.dead_topic,
                "allowed_replies": [f"{self.name}.out.*"],
            },
        }
        self.tables = {name: defaults.get(name, {}) | tables.get(name, {}) for name in defaults | tables}
        folder.mkdir(exist_ok=True)
        self.config = folder / "inferstream.toml"
        self.write_config()
        self.admin = KafkaAdminClient(bootstrap_servers=self.bootstrap_servers)
        self.producer = KafkaProducer(bootstrap_servers=self.bootstrap_servers, max_request_size=2**27)
        self.create_topic(self.requests, partitions)
        self.create_topic(self.replies_topic, partitions)
        self.create_topic(self.dead_topic)

    def write_config(self):
        """Saves changes to `tables`, for the next worker."""
        self.config.write_bytes(msgspec.toml.encode(self.tables))

    def create_topic(self, topic, partitions=1, config=None):
        self.admin.create_topics([NewTopic(topic, partitions, -1, topic_configs=config or {})])
        self._partitions[topic] = partitions
        if stale := self._readers.pop(topic, None):
            stale.close()
        return topic

    def start(self, *arguments, ready=True, **options):
        self.workers.append(Worker(self.config, *arguments, **options))
        return self.workers[-1].wait_ready() if ready else self.workers[-1]

    def send(self, request, *, encoding="msgpack", topic=None, **record):
        """Sends a dict, or bytes or None as they are. `record` may have a key, headers and a partition."""
        if isinstance(request, dict):
            request = msgpack.packb(request) if encoding == "msgpack" else json.dumps(request).encode()
        return self.producer.send(topic or self.requests, request, **record).add_errback(self._unsent.append)

    def read(self, topic, count=None, timeout=60):
        """All of a topic so far or, with `count`, once it has at least that many records."""
        if count is None:
            return list(self._reader(topic).catch_up())
        self._wait(lambda: len(self._reader(topic).poll()) >= count, timeout, topic)
        return list(self._reader(topic).records)

    def replies(self, count=None, timeout=60):
        return self.read(self.replies_topic, count, timeout)

    def dead_letters(self, count=None, timeout=60):
        return self.read(self.dead_topic, count, timeout)

    def ask_all(self, requests, **options):
        """Sends the requests, each with a key of its own, and returns their final replies in the same order."""
        reader, keys = self._reader(self.replies_topic), [uuid.uuid4().bytes for _ in requests]
        first = len(reader.records)
        for key, request in zip(keys, requests, strict=True):
            self.send(request, key=key, **options)
        finals = {}

        def are_answered():
            finals.update({r.key: r for r in reader.poll()[first:] if r["status"] != "partial"})
            return all(key in finals for key in keys)

        self._wait(are_answered, 60, self.replies_topic)
        return [finals[key] for key in keys]

    def ask(self, request, **options):
        return self.ask_all([request], **options)[0]

    def committed(self):
        """The group's offset for each partition of the request topic."""
        offsets = self.admin.list_group_offsets(self.name)[self.name]
        return {tp.partition: found.offset for tp, found in offsets.items() if tp.topic == self.requests}

    def close(self):
        for worker in self.workers:
            worker.stop(5)
        for client in (*self._readers.values(), self.producer, self.admin):
            client.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _reader(self, topic):
        if topic not in self._readers:
            self._readers[topic] = TopicReader(self.bootstrap_servers, topic, self._partitions.get(topic, 1))
        return self._readers[topic]

    def _wait(self, condition, timeout, topic):
        self.producer.flush()
        assert not self._unsent
        deadline = time.monotonic() + timeout
        while not condition():
            has_crashed = self.workers and all(
                not w.running and w.returncode not in (0, -signal.SIGKILL) for w in self.workers
            )
            if has_crashed or time.monotonic() > deadline:
                logs = "\n".join(worker.output()[-3000:] for worker in self.workers)
                raise AssertionError(f"{topic} has only {len(self._reader(topic).records)} records\n{logs}")
