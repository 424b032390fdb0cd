"""Drives ledgers through any order of reads, completions and handovers, beside a model that is just sets."""

import random
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from inferstream.schemas.job import Job
from inferstream.schemas.messages import ABSENT, Request
from inferstream.streams import ledger
from inferstream.streams.checkpoint import Backlog, Checkpoint
from inferstream.streams.ledger import Ledger, finish


def job_at(offset, key):
    return Job(Request(ABSENT), False, 1, "m", SimpleNamespace(offset=lambda: offset), key)


class Partition:
    """A log with holes, and its owner of the moment."""

    def __init__(self, log):
        self.log = log
        self.answers = []
        self.committed, self.committed_answers = (0, ""), 0
        self.ledger, self.running = None, []
        self.hand_over()

    def read(self, count):
        for offset in [offset for offset in self.log if offset >= self.ledger.read][:count]:
            track, key = self.log[offset]
            if not self.ledger.inherited.is_answered(track, offset):
                self.running.append(job_at(offset, key))
                self.ledger.admit(track, None, self.running[-1:])
            self.ledger.read = offset + 1

    def finish(self, jobs):
        self.running = [job for job in self.running if job not in jobs]
        released, dropped = finish(jobs)
        assert all(job.track.ledger is self.ledger for job in released)
        assert set(dropped) == {job for job in jobs if job.track.ledger is not self.ledger}
        self.answers += [job.record.offset() for job in released]

    def commit(self):
        checkpoint = self.ledger.checkpoint()
        self.committed, self.committed_answers = (checkpoint.offset, checkpoint.metadata()), len(self.answers)
        read_back = Checkpoint.parse(*self.committed)
        answered = {offset for offset, (track, _) in self.log.items() if read_back.is_answered(track, offset)}
        assert answered == set(self.answers)
        assert all(offset in answered for offset in self.log if offset < checkpoint.offset)

    def hand_over(self):
        """As with transactions, what was answered since the last commit never was."""
        del self.answers[self.committed_answers :]
        if self.ledger:
            self.ledger.close()
        self.ledger = Ledger(Checkpoint.parse(*self.committed))

    def overdue(self):
        """Finished requests that are held although no unanswered one with their track and key is before them."""
        running = {job.record.offset() for job in self.running if job.track.ledger is self.ledger}
        waiting = [offset for offset in self.log if offset < self.ledger.read and offset not in self.answers]
        return [
            offset
            for index, offset in enumerate(waiting)
            if offset not in running
            and (self.log[offset][1] is None or self.log[offset] not in [self.log[o] for o in waiting[:index]])
        ]


@settings(max_examples=400)
@given(seed=st.integers(), most_passed=st.sampled_from([0, 2, 1000]))
def test_every_request_is_answered_once_and_in_key_order(seed, most_passed):
    chance, usual = random.Random(seed), ledger.MAX_PASSED
    offsets = sorted(chance.sample(range(90), 50))
    partition = Partition({o: (chance.choice("abc"), chance.choice([None, b"1", b"2", b"3"])) for o in offsets})
    ledger.MAX_PASSED = most_passed
    try:
        for step in chance.choices(["read", "finish", "commit", "hand over"], [4, 6, 3, 1], k=80):
            if step == "read":
                partition.read(chance.randint(1, 8))
            elif step == "finish":
                partition.finish(chance.sample(partition.running, min(len(partition.running), chance.randint(1, 4))))
            elif step == "commit":
                partition.commit()
            else:
                partition.hand_over()
            assert partition.ledger.passed <= most_passed
            assert most_passed < 1000 or not partition.overdue()
        partition.read(len(offsets))
        partition.finish(chance.sample(partition.running, len(partition.running)))
    finally:
        ledger.MAX_PASSED = usual
    partition.commit()
    assert sorted(partition.answers) == offsets
    assert partition.committed == (offsets[-1] + 1, "")
    for stream in {entry for entry in partition.log.values() if entry[1]}:
        answers = [offset for offset in partition.answers if partition.log[offset] == stream]
        assert answers == sorted(answers)


def test_a_hundred_models_far_behind_fit_in_a_commit():
    chance, backlogs = random.Random(0), {}
    for model in range(100):
        *passed, start = sorted(chance.sample(range(10**12, 10**12 + 10**7), 1 + ledger.MAX_PASSED // 100))
        backlogs[f"/team-{chance.getrandbits(24):x}-model-{model}"] = Backlog(frozenset(passed), start)
    checkpoint = Checkpoint(10**12 + 10**7, backlogs)
    assert 0 < len(checkpoint.metadata()) <= 4096
    assert Checkpoint.parse(checkpoint.offset, checkpoint.metadata()) == checkpoint


def test_metadata_is_ignored_if_it_is_anothers_or_the_offset_was_moved():
    metadata = Checkpoint(9, {"/m": Backlog(frozenset(), 5)}).metadata()
    assert Checkpoint.parse(2, metadata) == Checkpoint.parse(2, "theirs") == Checkpoint.parse(2, None) == Checkpoint(2)
