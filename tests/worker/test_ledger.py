"""Drives ledgers through any order of reads, completions and handovers, beside a model that is just sets."""

import base64
import random
import zlib
from types import SimpleNamespace

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferstream.schemas.batch import Outcomes, Requests, Row
from inferstream.streams import ledger
from inferstream.streams.checkpoint import Backlog, Checkpoint, Context
from inferstream.streams.ledger import Ledger
from inferstream.streams.ordering import TrackTicket, put_in_order
from inferstream.streams.tracks import inherit


def request_at(offset, key, ticket):
    return Row(offset, record=SimpleNamespace(offset=lambda: offset, key=lambda: key), ticket=ticket)


class Partition:
    """A log with holes, and its owner of the moment."""

    def __init__(self, log):
        self.log = log
        self.answers = []
        self.committed, self.committed_answers = (0, ""), 0
        self.ledger, self.running, self.tickets = None, [], {}
        self.hand_over()

    def read(self, count):
        for offset in [offset for offset in self.log if offset >= self.ledger.read][:count]:
            track, key = self.log[offset]
            if not self.ledger.inherited.is_answered(track, offset):
                ticket = self.tickets.setdefault(
                    (self.ledger, track), TrackTicket(None, None, self.ledger, track, None)
                )
                self.running.append(request_at(offset, key, ticket))
                self.ledger.admit(track, "m", [self.running[-1].record])
            self.ledger.read = offset + 1

    def finish(self, requests):
        if not requests:
            return
        self.running = [each for each in self.running if each not in requests]
        count = len(requests)
        outcomes = Outcomes(Requests.of(requests), [-each.id for each in requests], *[[None] * count] * 3)
        due, dropped = ([outcome for batch in batches for outcome in batch] for batches in put_in_order(outcomes))
        assert all(each.request.ticket.ledger is self.ledger and each.output == -each.request.id for each in due)
        stale = sorted(each.id for each in requests if each.ticket.ledger is not self.ledger)
        assert sorted(each.request.id for each in dropped) == stale
        self.answers += [each.request.id for each in due]

    def commit(self):
        checkpoint = self.ledger.checkpoint()
        self.committed, self.committed_answers = (checkpoint.offset, checkpoint.metadata()), len(self.answers)
        assert len(self.committed[1]) <= 4096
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
        running = {each.id for each in self.running if each.ticket.ledger is self.ledger}
        waiting = [offset for offset in self.log if offset < self.ledger.read and offset not in self.answers]
        return [
            offset
            for index, offset in enumerate(waiting)
            if offset not in running
            and (self.log[offset][1] is None or self.log[offset] not in [self.log[o] for o in waiting[:index]])
        ]


@settings(max_examples=400)
@given(seed=st.integers(), most_passed=st.sampled_from([0, 2, 1000]), name_bytes=st.sampled_from([1, 1, 490, 2000]))
def test_every_request_is_answered_once_and_in_key_order(seed, most_passed, name_bytes):
    """With long names a commit has room for only three tracks, or for none."""
    chance, usual = random.Random(seed), ledger.MAX_PASSED
    offsets = sorted(chance.sample(range(90), 50))
    tracks = [chance.randbytes(name_bytes).hex() for _ in range(chance.choice([3, 6]))]
    partition = Partition({o: (chance.choice(tracks), chance.choice([None, b"1", b"2", b"3"])) for o in offsets})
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
            assert most_passed < 1000 or name_bytes > 1 or not partition.overdue()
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


def test_six_hundred_models_behind_hold_back_later_replies_rather_than_overflow_the_commit():
    chance = random.Random(0)
    slow = [f"/{chance.randbytes(8).hex()}" for _ in range(600)]
    partition = Partition({o: (slow[o // 2] if o % 2 else "/quick", None) for o in range(1200)})
    partition.read(1200)
    partition.finish(partition.running[::2])
    partition.commit()
    assert (100 < len(partition.answers) < 600, partition.ledger.blocking) == (True, {"m"})
    partition.finish(partition.running)
    assert (sorted(partition.answers), partition.ledger.blocking) == (list(range(1200)), set())


def test_what_version_0_2_0_committed_is_read():
    native = Checkpoint.parse(5, "inferstream1:m8wa1bS2JDUxVz9XH0JNZmDiXQMVyS/JSC2aqAwA")
    backlogs = {"team/m/team/m": Backlog(frozenset({5, 7}), 20), "team/m/other": Backlog(frozenset(), 40)}
    assert inherit(native, {"team/m": "team/m"}) == Checkpoint(90, backlogs)
    assert inherit(native, {"": ""}) == Checkpoint(5)
    source = Checkpoint.parse(5, "inferstream1:m8wa1biqOL+0KDnVqlg/cSIDAA==")
    assert inherit(source, {"source:s": "b"}) == Checkpoint(90, {"source:s/b": Backlog(frozenset(), 5)})


def test_version_0_2_0_reads_what_is_committed_now():
    """As it must during a rolling upgrade. These are its steps."""
    checkpoint = Checkpoint(9, {"/m": Backlog(frozenset(), 5)}, Context(1, 2, 3, {"": ""}, {4: 5}))
    packed = base64.b64decode(checkpoint.metadata().removeprefix("inferstream1:"))
    assert msgpack.unpackb(zlib.decompress(packed, wbits=-15)) == [5, 9, {"/m": [0]}]
    assert Checkpoint.parse(5, checkpoint.metadata()) == checkpoint


@pytest.mark.parametrize(
    ("old", "behind", "now", "expected"),
    [
        ({"source:a": "m", "source:b": "n"}, "source:a/m", {"source:c": "m", "source:d": "n"}, ["source:c/m"]),
        ({"source:a": "m", "source:b": "n"}, "source:a/m", {"source:b": "n"}, []),
        ({"m": "m"}, "m/other", {"": ""}, ["/other"]),
        ({"m": "m"}, "m/m", {"n": "n"}, ["n/m", "n/n"]),
    ],
)
def test_a_backlog_follows_its_requests_to_their_new_tracks(old, behind, now, expected):
    backlog = Backlog(frozenset({3}), 5)
    checkpoint = Checkpoint(9, {behind: backlog}, Context(0, 0, 0, old, {}))
    assert inherit(checkpoint, now) == Checkpoint(9, dict.fromkeys(expected, backlog))


def test_metadata_is_ignored_if_it_is_anothers_or_the_offset_was_moved():
    metadata = Checkpoint(9, {"/m": Backlog(frozenset(), 5)}).metadata()
    assert Checkpoint.parse(2, metadata) == Checkpoint.parse(2, "theirs") == Checkpoint.parse(2, None) == Checkpoint(2)
