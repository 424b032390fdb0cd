"""Compares every request in the log with every reply. It shares no code, and no Kafka client, with the worker."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass

import msgpack
from kafka import KafkaConsumer, TopicPartition

from tests.harness import TopicReader


@dataclass
class Verdict:
    requests: int = 0
    lost: int = 0
    repeated: int = 0
    wrong: int = 0
    out_of_order: int = 0


def read_all(bootstrap_servers, topic, partitions):
    with closing(TopicReader(bootstrap_servers, topic, partitions)) as reader:
        return reader.catch_up()


def is_stable(bootstrap_servers, topic, partitions):
    """A killed worker's open transaction hides later records until it times out."""
    ends = []
    for isolation in ("read_uncommitted", "read_committed"):
        with closing(KafkaConsumer(bootstrap_servers=bootstrap_servers, isolation_level=isolation)) as consumer:
            ends.append(consumer.end_offsets([TopicPartition(topic, number) for number in range(partitions)]))
    return ends[0] == ends[1]


def judge(requests, replies, dead_letters):
    """Each argument is the records of a topic. A request `{"x": [n]}` is answered with 2n, and any other refused."""
    asked = {}
    for record in requests:
        request = msgpack.unpackb(record.raw)
        (x,) = request["input"]["x"]
        asked[request["id"]] = record, request["model"], (2 * x).to_bytes(4, "little") if type(x) is int else None
    verdict, answers, last_offsets = Verdict(requests=len(asked)), Counter(), {}
    for record in replies:
        reply = msgpack.unpackb(record.raw)
        if reply["id"] not in asked:
            verdict.wrong += 1
            continue
        request, model, data = asked[reply["id"]]
        outcome = reply["output"]["y"]["data"] if reply["status"] == "ok" else reply["error"]["code"]
        expected = data or "invalid_input", model, request.key, request.headers[0]
        verdict.wrong += (outcome, reply["model"], record.key, record.headers[0]) != expected
        answers[reply["id"]] += 1
        if answers[reply["id"]] == 1:
            verdict.out_of_order += request.offset < last_offsets.get((request.key, model), 0)
            last_offsets[request.key, model] = request.offset
    letters = Counter(letter.raw for letter in dead_letters)
    bad = {name: request.raw for name, (request, _, data) in asked.items() if data is None}
    verdict.lost = sum(not answers[name] or (name in bad and not letters[bad[name]]) for name in asked)
    verdict.repeated = answers.total() - len(answers) + letters.total() - len(letters)
    verdict.wrong += len(letters.keys() - bad.values())
    return verdict
