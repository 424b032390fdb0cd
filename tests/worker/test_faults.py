"""Whose fault a failure is, against a simulated server whose state may change between any two calls."""

import random
from collections import defaultdict
from dataclasses import dataclass

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from inferstream.pipeline.faults import Evidence, Fail, Fault, FaultIsolator, Health, Probe, Run, Setback, Wait
from inferstream.schemas.batch import History
from inferstream.schemas.messages import Failure

GRACE = 60
FAULTS = {
    "unreadable": Fault.LOCAL,
    "refused": Fault.REFUSED,
    "failing": Fault.FAILED,
    "unavailable": Fault.TEMPORARY,
    "slow": Fault.TIMED_OUT,
    "says busy": Fault.BUSY,
}
KINDS = st.sampled_from(["good", "good", "good", *FAULTS, "crashes", "sickens"])
STATES = {"down": Fault.TEMPORARY, "hung": Fault.TIMED_OUT, "sick": Fault.FAILED, "full": Fault.BUSY}


@dataclass(eq=False)
class Request:
    kind: str
    sent_at: float
    outcome: object = None


class Simulation:
    """A server, and a lane with three slots whose batches advance one call at a time."""

    def __init__(self, keeps_witness=True, seed=0):
        self.now, self.state, self.flakiness, self.chance = 0.0, "well", 0, random.Random(seed)
        self.keeps_witness, self.has_answered, self.witness_is_stale = keeps_witness, False, False
        self.evidence, self.histories = Evidence(GRACE, self.clock), defaultdict(History)
        self.requests, self.waiting, self.slots, self.calls = [], [], [], 0

    def clock(self):
        self.now += 1e-6
        return self.now

    def send(self, kinds):
        new = [Request(kind, self.now) for kind in kinds]
        self.requests += new
        self.waiting += new

    def dispatch(self, count):
        batch, self.waiting = self.waiting[:count], self.waiting[count:]
        self.slots.append([batch, FaultIsolator(self.evidence, self.histories).serve(batch), None])

    def advance(self, slot):
        batch, steps, result = slot
        try:
            step = steps.send(result)
        except StopIteration:
            assert all(request.outcome for request in batch)
            step = Wait(Health.WORKS)
        match step:
            case Run(rows):
                assert rows
                assert not any(row.outcome for row in rows)
                slot[2] = self.run(rows)
            case Probe():
                slot[2] = self.probe()
            case Fail(row, failure):
                self.check(row, failure)
                row.outcome, slot[2] = failure, None
            case Wait():
                self.slots.remove(slot)
                self.waiting += [request for request in batch if not request.outcome]

    def run(self, rows):
        unreadable = [row for row in rows if row.kind == "unreadable"]
        kinds = {row.kind for row in rows}
        if self.state == "well" and not unreadable and kinds & {"crashes", "sickens"}:
            self.state = "down" if "crashes" in kinds else "sick"
        fault = Fault.LOCAL if unreadable else self.call(next((FAULTS[k] for k in FAULTS if k in kinds), None))
        for row in rows:
            row.outcome = None if fault else "ok"
        text = "bad row" if "failing" in kinds and self.state == "well" else "CUDA error"
        self.witness_is_stale &= bool(fault)
        return [Setback(rows, fault, Failure("inference_failed", text))] if fault else []

    def probe(self):
        if self.state == "down":
            return Health.DOWN
        if not (self.has_answered and self.keeps_witness):
            return Health.UNPROVEN
        fault = self.call(Fault.FAILED if self.witness_is_stale else None)
        return {None: Health.WORKS, Fault.BUSY: Health.BUSY, Fault.TIMED_OUT: Health.HUNG}.get(fault, Health.SICK)

    def call(self, own_fault):
        self.calls += 1
        is_unlucky = self.chance.random() < self.flakiness
        fault = STATES.get(self.state) or own_fault or (Fault.FAILED if is_unlucky else None)
        if not fault:
            self.has_answered = True
            self.evidence.answered(self.clock())
        return fault

    def check(self, request, failure):
        assert not request.outcome
        if not failure.retryable:
            assert request.kind in ("unreadable", "refused", "failing")
        elif "went down" not in failure.message:
            assert self.now - request.sent_at >= GRACE

    def finish(self, most_steps=50_000):
        """With the server restarted whenever a request takes it down."""
        for _ in range(most_steps):
            if not self.slots:
                if not self.waiting:
                    return
                self.state, self.now = "well", self.now + 2
                if all(request.kind == "says busy" for request in self.waiting):
                    self.send(["good"])  # Only an answer to another request shows that the queue is not full.
                self.dispatch(8)
            self.advance(self.slots[0])
        raise AssertionError(f"{[request for request in self.requests if not request.outcome]} never end")


class AnyOrderOfEvents(RuleBasedStateMachine):
    @initialize(keeps_witness=st.booleans(), seed=st.integers(0, 999))
    def start(self, keeps_witness, seed):
        self.world = Simulation(keeps_witness, seed)

    @rule(kinds=st.lists(KINDS, min_size=1, max_size=6))
    def send(self, kinds):
        self.world.send(kinds)

    @precondition(lambda self: self.world.waiting and len(self.world.slots) < 3)
    @rule(count=st.integers(1, 8))
    def dispatch(self, count):
        self.world.dispatch(count)

    @precondition(lambda self: self.world.slots)
    @rule(turns=st.lists(st.integers(0, 2), min_size=1, max_size=40))
    def advance(self, turns):
        for turn in turns:
            if self.world.slots:
                self.world.advance(self.world.slots[turn % len(self.world.slots)])

    @rule(state=st.sampled_from(["well", "well", "well", *STATES]))
    def change_state(self, state):
        self.world.state = state

    @rule(flakiness=st.sampled_from([0, 0.3, 0.6]))
    def fail_at_random(self, flakiness):
        self.world.flakiness = flakiness

    @rule()
    def load_weights_that_fail_the_witness(self):
        self.world.witness_is_stale = True

    @rule(seconds=st.sampled_from([1, GRACE]))
    def pass_time(self, seconds):
        self.world.now += seconds

    @invariant()
    def no_good_request_has_failed_for_good(self):
        outcomes = [request.outcome for request in self.world.requests if request.kind == "good"]
        assert all(outcome.retryable for outcome in outcomes if isinstance(outcome, Failure))

    def teardown(self):
        if world := getattr(self, "world", None):
            world.witness_is_stale = False
            world.finish()
            assert all(request.outcome for request in world.requests)
            self.no_good_request_has_failed_for_good()


TestAnyOrderOfEvents = AnyOrderOfEvents.TestCase
# Shrinking a run that never ends takes minutes; add that phase to look into a failure.
TestAnyOrderOfEvents.settings = settings(max_examples=200, stateful_step_count=60, phases=[Phase.generate])


def proven(**options):
    world = Simulation(**options)
    world.send(["good"])
    world.finish()
    return world


@pytest.mark.parametrize("flakiness", [0.05, 0.3, 0.5])
def test_a_model_that_fails_at_random_fails_only_the_bad_requests(flakiness):
    for seed in range(5):
        world = proven(seed=seed)
        world.flakiness = flakiness
        world.send(["failing" if number % 50 == 25 else "good" for number in range(500)])
        world.finish()
        assert [request.outcome == "ok" for request in world.requests] == [r.kind == "good" for r in world.requests]


def test_a_bad_request_among_good_ones_fails_at_once_and_the_next_like_it_in_fewer_calls():
    world = proven()
    for tries in 25, 6:
        world.calls = 0
        world.send(["good"] * 500 + ["failing"] + ["good"] * 523)
        world.dispatch(1024)
        world.finish()
        assert world.requests[-524].outcome == Failure("inference_failed", "bad row")
        assert world.calls <= 2 + 2 * 10 + 2 * tries
    assert world.now < GRACE


@pytest.mark.parametrize("state", STATES)
def test_an_outage_of_a_model_that_has_answered_fails_nothing_however_long(state):
    world = proven()
    world.state = state
    world.send(["good"] * 5)
    for _ in range(100):
        world.now += GRACE
        world.dispatch(8)
        while world.slots:
            world.advance(world.slots[0])
    assert len(world.waiting) == 5
    world.finish()
    assert {request.outcome for request in world.requests} == {"ok"}


def test_a_model_that_fails_only_the_witness_is_not_waited_for():
    world = proven()
    world.witness_is_stale = True
    world.send(["failing", "good"] * 8)
    world.finish()
    assert [request.outcome == "ok" for request in world.requests[1:]] == [False, True] * 8


def test_a_call_that_was_cut_off_is_tried_again_however_long_the_probe_took():
    world = Simulation()
    world.send(["good"])
    world.finish()
    world.send(["good"])
    world.dispatch(1)
    world.state = "down"
    world.advance(world.slots[0])
    world.advance(world.slots[0])
    world.slots[0][2], world.state, world.now = Health.WORKS, "well", world.now + 2 * GRACE
    world.finish()
    assert [request.outcome for request in world.requests] == ["ok", "ok"]
