"""The batcher and the budget, in any order of events."""

from hypothesis import given
from hypothesis import strategies as st

from inferstream.pipeline.batcher import Batcher
from inferstream.pipeline.budget import Pool
from inferstream.schemas.job import Job
from inferstream.schemas.messages import ABSENT, Request

SIZES = st.lists(st.integers(1, 100), max_size=30)


def jobs_of(sizes):
    return [Job(Request(ABSENT), False, size, "m") for size in sizes]


@given(SIZES, st.integers(1, 8), st.integers(1, 1000), st.integers(0, 50))
def test_batches_are_in_order_and_as_full_as_their_limits_allow(sizes, count, room, each):
    batcher, waiting = Batcher(), jobs_of(sizes)
    batcher.add(waiting)

    def need(jobs):
        return sum(each + 3 * job.size for job in jobs)

    while waiting:
        batch, needed = batcher.take(count, room, each, may_start_new=True)
        longest = max(n for n in range(1, count + 1) if n == 1 or need(waiting[:n]) <= room)
        assert (batch, needed) == (waiting[:longest], need(batch))
        del waiting[:longest]
    assert len(batcher) == 0


@given(SIZES, st.data())
def test_no_job_is_lost_or_doubled_by_being_put_back_set_aside_or_removed(sizes, data):
    batcher, jobs, done = Batcher(), jobs_of(sizes), []
    batcher.add(jobs)
    for _ in range(20):
        batch, _ = batcher.take(3, 10**6, 0, may_start_new=data.draw(st.booleans()))
        data.draw(st.sampled_from([batcher.put_back, batcher.set_aside, done.extend]))(batch)
        if data.draw(st.booleans()):
            batcher.recall()
        size = data.draw(st.integers(1, 100))
        done += batcher.remove(lambda job, size=size: job.size == size)
    done += batcher.remove(lambda job: True)
    assert sorted(map(id, done)) == sorted(map(id, jobs))


def test_sources_take_turns():
    batcher, backlog, calls = Batcher(), jobs_of([1] * 6), jobs_of([1] * 3)
    for call in calls:
        call.sink = "HTTP"
    batcher.add(backlog)
    assert batcher.is_filling(99)
    batcher.add(calls)
    assert not batcher.is_filling(99)
    taken = [batcher.take(2, 99, 0, may_start_new=True)[0] for _ in range(5)]
    assert taken == [backlog[:2], calls[:2], backlog[2:4], calls[2:], backlog[4:]]


def test_returned_jobs_go_first_and_those_set_aside_only_when_recalled():
    batcher, (suspect, new, returned) = Batcher(), jobs_of([1, 1, 1])
    batcher.set_aside([suspect])
    batcher.add([new])
    batcher.put_back([returned])
    assert [batcher.take(9, 99, 0, may_start_new=True)[0] for _ in range(3)] == [[returned], [new], []]
    batcher.add([new])
    batcher.recall()
    assert [batcher.take(9, 99, 0, may_start_new=False)[0] for _ in range(2)] == [[suspect], []]


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.floats(-1, 1)), max_size=50))
def test_models_that_keep_to_their_room_never_overfill_the_pool_nor_shut_another_out(steps):
    pool = Pool(10**6)
    for model, fraction in steps:
        pool.add(model, int(fraction * (max(0, pool.room(model)) if fraction > 0 else pool.held[model])))
        assert 0 <= pool.used <= pool.size
        assert pool.held[model] <= pool.share
        assert pool.room("newcomer") > 0
