"""The workers of one delivery mode: their topics, their memory, how far they have got, and their verdict."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from confluent_kafka import Consumer, IsolationLevel, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic, OffsetSpec

from tests.chaos.checker import DEAD_LETTERS, EXCUSED, FINDINGS, REPEATED, REPLIES, Checker, Findings, read_on
from tests.chaos.sender import MAIN_TOPIC, PATIENT_CLIENT, RECREATED_TOPIC, Sent
from tests.chaos.traffic import REPLY_TOPICS, TO_RECREATED, UNWRITABLE_TOPICS
from tests.harness import wait_for

MEMORY = 128 * 2**20
MOST_MEMORY = 1.25
"""A worker's peak above its idle size, as a multiple of `MEMORY`."""
EXITED = "workers that ended badly"
_KILLED_AT = 8 * MEMORY
"""As a container's limit would, this spares the machine."""


def memory_of(pid, field):
    """A size from a process's status, in bytes. It is 0 once the process has ended."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) * 1024
    return 0


@dataclass
class Verdict:
    requests: int
    findings: Findings
    memory: float
    """The highest peak of any worker above idle, as a multiple of `MEMORY`."""
    memory_step: str
    may_repeat: bool

    def broken_promises(self):
        """A line for each."""
        allowed = {EXCUSED, REPEATED} if self.may_repeat else {EXCUSED}
        lines = [
            f"{finding}: {count:,}, {subject}; {self.findings.examples[finding, subject]}"
            for finding in (*FINDINGS, EXITED)
            if finding not in allowed
            for subject, count in self.findings.counts[finding].items()
        ]
        if self.memory > MOST_MEMORY:
            lines.append(f"memory: {self.memory:.2f} times the limit, during {self.memory_step}")
        return lines


class Deployment:
    """`start_options` are for `Service.start`. A worker that ends is counted and replaced, by `supervise`."""

    def __init__(self, service, *, partitions, secrets, start_options):
        self.prefix, self.workers = service.name, []
        self.sent, self.findings = Sent(), Findings()
        self.checker = Checker(self.sent, secrets, self.findings)
        self.step = "the start"
        self.generation = 1
        self._service, self._start_options = service, start_options
        self._options = {"bootstrap.servers": service.bootstrap_servers, **PATIENT_CLIENT}
        self._admin = AdminClient(self._options)
        self._group = self._watch_group()
        self._idle = self._peak = 0
        self._peak_step = self.step
        self._committed, self._positions = {}, {}
        topics = {RECREATED_TOPIC: {}} | REPLY_TOPICS | UNWRITABLE_TOPICS
        for topic, config in topics.items():
            service.create_topic(self.topic(topic), config=config)
        service.admin.close()  # These would not outlast the faults.
        service.producer.close()
        service.tables["topics"]["requests"].append(self.topic(RECREATED_TOPIC))
        service.write_config()
        self.partitions = dict.fromkeys([DEAD_LETTERS, *REPLY_TOPICS], 1) | {REPLIES: partitions}
        """Of the topics that the checker reads."""

    def topic(self, name):
        return f"{self.prefix}.{name}"

    def start(self, workers):
        self.workers = [self._start_worker() for _ in range(workers)]

    def measure_idle(self):
        self._idle = min(memory_of(worker.wait_ready().pid, "VmRSS") for worker in self.workers)

    def supervise(self):
        for seat, worker in enumerate(self.workers):
            if self._measure(worker) > _KILLED_AT:
                worker.kill()
                self._blame(worker, "killed for its memory")
            elif not worker.running:
                self._blame(worker, f"exited by itself with status {worker.returncode}")
            else:
                continue
            self.workers[seat] = self._start_worker()

    def signal(self, seat, number):
        worker = self.workers[seat]
        self._measure(worker)
        if worker.running:
            worker.send_signal(number)

    def wait_for_exit(self, seat, status, seconds):
        worker, deadline = self.workers[seat], time.monotonic() + seconds
        while self._measure(worker) and time.monotonic() < deadline:
            time.sleep(0.05)
        if time.monotonic() >= deadline:
            self._blame(worker, f"still running after {seconds} s")
            worker.kill()
            return
        wait_for(lambda: not worker.running)
        if worker.returncode != status:
            self._blame(worker, f"stopped with status {worker.returncode}")

    def replace(self, seat):
        self.workers[seat] = self._start_worker()

    def lag(self, ends):
        """How many records before `ends`, which are as in `Sent`, the group has not committed."""
        generations = {self.topic(MAIN_TOPIC): 0, self.topic(RECREATED_TOPIC): self.generation}
        topics = {generation: topic for topic, generation in generations.items()}
        ends = {log: end for log, end in ends.items() if log[0] in topics}
        asked = [TopicPartition(topics[generation], number) for generation, number in ends]
        try:
            for found in self._group.committed(asked, timeout=5) if asked else ():
                if found.offset >= 0:
                    self._committed[generations[found.topic], found.partition] = found.offset
        except KafkaException:  # A new client, so that no trouble of the old one is taken for a stall.
            self._group.close()
            self._group = self._watch_group()
        return sum(max(0, end - self._committed.get(log, 0)) for log, end in ends.items())

    def ends(self, topics, isolation=IsolationLevel.READ_UNCOMMITTED):
        """The sum of the end offsets of some topics that the checker reads."""
        asked = {TopicPartition(*partition): OffsetSpec.latest() for partition in self._partitions_of(topics)}

        def ask():
            try:
                found = self._admin.list_offsets(asked, isolation_level=isolation, request_timeout=5)
                return [end.result().offset for end in found.values()]
            except KafkaException:  # An admin client goes on asking with the leader epochs that it first saw.
                self._admin = AdminClient(self._options)

        return sum(wait_for(ask))

    def is_stable(self, topics):
        """A killed worker's open transaction hides later records until it times out."""
        return self.ends(topics, IsolationLevel.READ_COMMITTED) == self.ends(topics)

    def add_partitions(self):
        self.partitions[REPLIES] += 1
        new = [NewPartitions(self.topic(topic), self.partitions[REPLIES]) for topic in (MAIN_TOPIC, REPLIES)]
        _wait_for_all(self._admin.create_partitions(new))

    def recreate_topics(self):
        """A request topic, and a reply topic whose records have been checked."""
        requests, replies = self.topic(RECREATED_TOPIC), self.topic(TO_RECREATED.reply_to)
        _wait_for_all(self._admin.delete_topics([requests, replies]))
        self.generation += 1
        self._positions.pop((replies, 0), None)
        _wait_for_all(self._admin.create_topics([NewTopic(requests, 1), NewTopic(replies, 1)]))

    def check(self):
        """Gives the checker what has been written since the last time."""
        partitions = self._partitions_of(self.partitions)
        for record in read_on(self._service.bootstrap_servers, partitions, self._positions):
            self.checker.take(record.topic.removeprefix(f"{self.prefix}."), record)

    def free_disk(self):
        """Deletes the requests that are committed, and what the checker has read. Whatever stays goes the next time."""
        done = {(self.topic(MAIN_TOPIC), log[1]): end for log, end in self._committed.items() if log[0] == 0}
        if before := [TopicPartition(*partition, offset) for partition, offset in (done | self._positions).items()]:
            self._admin = AdminClient(self._options)  # Leaders may have moved.
            with suppress(KafkaException):
                _wait_for_all(self._admin.delete_records(before, request_timeout=5, operation_timeout=0))

    def verdict(self):
        self.checker.finish(self._committed)
        may_repeat = self._service.tables["kafka"].get("delivery") != "exactly_once"
        return Verdict(len(self.sent), self.findings, (self._peak - self._idle) / MEMORY, self._peak_step, may_repeat)

    def close(self):
        for worker in self.workers:
            worker.kill()
        self._group.close()

    def _watch_group(self):
        """A consumer that never joins. An admin client that asks for a group's offsets can crash the process."""
        return Consumer(self._options | {"group.id": self.prefix, "isolation.level": "read_uncommitted"})

    def _start_worker(self):
        return self._service.start(ready=False, **self._start_options)

    def _measure(self, worker):
        peak = memory_of(worker.pid, "VmHWM") if worker.returncode is None else 0
        if peak > self._peak:
            self._peak, self._peak_step = peak, self.step
        return peak

    def _blame(self, worker, what):
        last_line = worker.output().strip().rpartition("\n")[2]
        self.findings.add(EXITED, what, f"during {self.step}, {worker.log.name} ends: {last_line[:300]}")

    def _partitions_of(self, topics):
        return [(self.topic(topic), number) for topic in topics for number in range(self.partitions[topic])]


def _wait_for_all(futures):
    for future in futures.values():
        future.result()
