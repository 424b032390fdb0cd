"""Compares every request with every reply and dead letter. It shares no code, and no Kafka client, with the worker.

It reads as the run goes on and keeps a few bytes for each request, so that what it has read can be deleted.
"""

import json
import struct
import time
import zlib
from collections import Counter, defaultdict
from contextlib import closing

import msgpack
from kafka import KafkaConsumer, TopicPartition

from tests.chaos.sender import key_bytes
from tests.chaos.traffic import digest

REPLIES, DEAD_LETTERS = "out", "dead"
LOST, WRONG, OUT_OF_ORDER, REPEATED, STALLED, LEAKED = "lost", "wrong", "out of order", "repeated", "stalled", "leaked"
FAILED, RETRYABLE, EXCUSED = "good, failed for good", "good, failed as retryable", "the same, of a hung model"
FINDINGS = LOST, WRONG, OUT_OF_ORDER, REPEATED, STALLED, FAILED, RETRYABLE, EXCUSED, LEAKED
_RESULT, _ERROR, _LETTER = 1, 2, 4


class Findings:
    """Counts of what went wrong, and an example for each subject: a kind of request, or a fault."""

    def __init__(self):
        self.counts, self.examples = defaultdict(Counter), {}

    def add(self, finding, subject, example):
        self.counts[finding][subject] += 1
        self.examples.setdefault((finding, subject), example)

    def __getitem__(self, finding):
        return self.counts[finding].total()


class Checker:
    """Judges the records that answer `sent`. None may hold any of the `secrets`."""

    def __init__(self, sent, secrets, findings):
        self.outages = []
        """Each a model, and the range of its requests that may be failed as `model_unavailable`."""
        self._sent, self._secrets, self._findings = sent, secrets, findings
        self._seen = bytearray()
        self._latest, self._overtaken, self._misjudged = {}, {}, set()

    def take(self, topic, record):
        """`topic` is without the deployment's prefix. Each partition's records must come in their order."""
        self._seen.extend(bytes(len(self._sent) - len(self._seen)))
        try:
            headers = dict(record.headers)
            number = int(headers["n"])
            if record.key != key_bytes(self._sent.keys[number]):
                self._note(WRONG, number, f"has the key {record.key}")
            text = b"".join([record.value or b"", *filter(None, headers.values())])
            for secret in self._secrets:
                if secret in text:
                    self._note(LEAKED, number, f"has {secret.decode()!r} in {topic}")
            if topic == DEAD_LETTERS:
                self._take_letter(number, record, headers)
            else:
                self._take_reply(number, record, topic)
        except (LookupError, TypeError, ValueError, struct.error) as error:
            self._findings.add(WRONG, "unreadable", f"{topic}:{record.partition}:{record.offset}: {error!r}")

    def finish(self, committed):
        """Counts what is missing: as lost if its offset is `committed`, or else as stalled."""
        for number, (_, latest) in self._overtaken.items():
            self._note(OUT_OF_ORDER, number, f"was answered after {latest}")
        for number, seen in enumerate(self._seen.ljust(len(self._sent), b"\0")):
            if seen & _ERROR and seen & _LETTER:
                continue
            if seen == _RESULT | _LETTER:
                self._note(REPEATED, number, "has a result and a dead letter")
            elif seen != _RESULT and not self._sent.kinds[number].may_vanish:
                is_committed = self._sent.offsets[number] < committed.get(self._sent.log_of(number), 0)
                self._note(
                    LOST if is_committed else STALLED, number, f"has no {'letter' if seen & _ERROR else 'reply'}"
                )

    def _take_reply(self, number, record, topic):
        kind = self._sent.kinds[number]
        reply = json.loads(record.value) if record.value[:1] == b"{" else msgpack.unpackb(record.value)
        if (reply["id"], reply["model"]) != (number, kind.model):
            self._note(WRONG, number, f"has the id {reply['id']} and the model {reply['model']}")
        if topic != (kind.reply_to or REPLIES) and not (kind.errors and topic == REPLIES):
            self._note(WRONG, number, f"was answered on {topic}")
        self._check_order(number, (topic, record.partition))
        if reply["status"] == "ok":
            self._seen[number] |= _RESULT
            y = reply["output"]["y"]
            data = y["data"] if type(y["data"]) is bytes else struct.pack(f"<{len(y['data'])}I", *y["data"])
            if digest(y["shape"], data) != self._sent.answers[number] or (kind.errors and not kind.may_succeed):
                self._note(WRONG, number, f"has the result {str(y)[:100]}")
        else:
            self._seen[number] |= _ERROR
            self._check_error(number, *(reply["error"][field] for field in ("code", "retryable", "message")))

    def _take_letter(self, number, record, headers):
        if self._seen[number] & _LETTER:
            self._note(REPEATED, number, "has another dead letter")
        self._seen[number] |= _LETTER
        is_pointer = headers.get("inferstream-omitted") == b"record"
        if not is_pointer and zlib.crc32(record.value) != self._sent.checksums[number]:
            self._note(WRONG, number, "has a dead letter with other bytes")
        code, retryable, message = (
            headers[f"inferstream-{name}"].decode() for name in ("error", "retryable", "message")
        )
        self._check_error(number, code, retryable == "true", message)

    def _check_order(self, number, place):
        """Order shows only within one `place`, and a repeat can go to another once partitions have been added."""
        if self._seen[number] & (_RESULT | _ERROR):
            self._note(REPEATED, number, "has another reply")
            if number in self._overtaken and self._overtaken[number][0] != place:
                del self._overtaken[number]
        elif key := self._sent.keys[number]:
            sequence = self._sent.log_of(number), key, self._sent.kinds[number].model, place
            latest = self._latest.get(sequence, -1)
            if number < latest:
                self._overtaken[number] = place, latest
            else:
                self._latest[sequence] = number

    def _check_error(self, number, code, is_retryable, message):
        kind = self._sent.kinds[number]
        is_unavailable = code == "model_unavailable"
        if is_unavailable and not is_retryable:
            finding = WRONG if kind.errors else FAILED
        elif code in kind.errors and kind.retryable in (None, is_retryable):
            return
        elif is_unavailable and any(kind.model == model and number in numbers for model, numbers in self.outages):
            finding = EXCUSED
        elif kind.errors:
            finding = WRONG
        else:
            finding = RETRYABLE if is_retryable else FAILED
        if (finding, number) not in self._misjudged:  # Its reply and its dead letter count as one.
            self._misjudged.add((finding, number))
            self._note(finding, number, f"got {code}{', retryable' * is_retryable}: {message[:300]!r}")

    def _note(self, finding, number, what):
        kind = self._sent.kinds[number]
        place = f"partition {self._sent.partitions[number]}, offset {self._sent.offsets[number]}"
        self._findings.add(finding, f"{kind.name} ({kind.model})", f"request {number} ({place}) {what}")


def read_on(bootstrap_servers, partitions, positions):
    """Yields the committed records of `partitions` after `positions`, and moves those on.

    Both give a partition as its topic and number. The consumer is new each time, so it need not outlast a fault.
    """
    options = {"isolation_level": "read_committed", "fetch_max_wait_ms": 50, "max_poll_records": 10_000}
    options |= {"auto_offset_reset": "none", "enable_auto_commit": False}
    with closing(KafkaConsumer(bootstrap_servers=bootstrap_servers, **options)) as consumer:
        ends = consumer.end_offsets([TopicPartition(*partition) for partition in partitions])
        behind = [partition for partition, end in ends.items() if positions.get(partition, 0) < end]
        if behind:
            consumer.assign(behind)
        for partition in behind:
            consumer.seek(partition, positions.get(partition, 0))
        deadline = time.monotonic() + 120
        while behind:
            assert time.monotonic() < deadline, f"Kafka does not serve {behind}"
            for records in consumer.poll(50).values():
                yield from records
                deadline = time.monotonic() + 120
            for partition in behind:
                positions[partition] = consumer.position(partition)
            consumer.pause(*(partition for partition in behind if positions[partition] >= ends[partition]))
            behind = [partition for partition in behind if positions[partition] < ends[partition]]
