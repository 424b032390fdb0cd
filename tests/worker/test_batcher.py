"""The batcher and the budget, in any order of events."""

from itertools import chain, count

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from inferstream.pipeline.batcher import Batcher, everyone
from inferstream.pipeline.budget import Pool
from inferstream.schemas.batch import Requests, Row

SIZES = st.lists(st.lists(st.integers(1, 100), max_size=12), max_size=5)


def requests_of(ids, size=1):
    return Requests.of([Row(id, size=size) for id in ids])


def filled(reads):
    """A batcher that was given a batch for each list of sizes. The ids count from 0."""
    batcher, ids = Batcher(), count()
    for sizes in reads:
        batcher.add(Requests.of([Row(next(ids), size=size) for size in sizes]), "topic")
    return batcher


def take(batcher, most, *, may_start_new=True):
    return "".join(batcher.take(most, 99, 0, may_start_new=may_start_new)[0].ids)


@given(SIZES, st.integers(1, 8), st.integers(1, 1000), st.integers(0, 50))
def test_batches_are_in_order_and_as_full_as_their_limits_allow(reads, most, room, each):
    batcher, waiting = filled(reads), list(enumerate(chain(*reads)))

    def need(pairs):
        return sum(each + 3 * size for _, size in pairs)

    while waiting:
        assert len(batcher) == len(waiting)
        batch, needed = batcher.take(most, room, each, may_start_new=True)
        longest = max(n for n in range(1, most + 1) if n == 1 or need(waiting[:n]) <= room)
        assert (list(zip(batch.ids, batch.sizes, strict=True)), needed) == (waiting[:longest], need(waiting[:longest]))
        del waiting[:longest]
    assert len(batcher) == 0


@given(SIZES, st.data())
def test_no_request_is_lost_or_doubled_by_being_put_back_set_aside_or_removed(reads, data):
    batcher, done = filled(reads), []
    for _ in range(20):
        batch, _ = batcher.take(3, 10**6, 0, may_start_new=data.draw(st.booleans()))
        data.draw(st.sampled_from([batcher.put_back, batcher.set_aside, done.extend]))(batch)
        if data.draw(st.booleans()):
            batcher.recall(data.draw(st.sampled_from([None, 2])))
        size = data.draw(st.integers(1, 100))
        done += batcher.remove(lambda requests, size=size: [each == size for each in requests.sizes])
    done += batcher.remove(everyone)
    assert sorted(request.id for request in done) == list(range(sum(map(len, reads))))


def test_batches_that_were_cut_ahead_come_out_as_they_were_prepared_and_before_the_rest():
    batcher = Batcher()
    for ids in "ab", "cdefg":
        batcher.add(requests_of(ids), "topic")
        batcher.cut("topic", 3, lambda requests: replace(requests, ids=[id.upper() for id in requests.ids]))
    batcher.remove(lambda requests: [id == "B" for id in requests.ids])
    assert [take(batcher, 3) for _ in range(4)] == ["AC", "DEF", "g", ""]


def test_sources_take_turns():
    batcher = Batcher()
    batcher.add(requests_of("abcdef"), "topic")
    assert batcher.is_filling(99)
    batcher.add(requests_of("XYZ"), "HTTP")
    assert not batcher.is_filling(99)
    assert [take(batcher, 2) for _ in range(5)] == ["ab", "XY", "cd", "Z", "ef"]


def test_returned_requests_go_first_and_those_set_aside_only_when_recalled():
    batcher = Batcher()
    batcher.set_aside(requests_of("s"))
    batcher.add(requests_of("n"), "topic")
    batcher.put_back(requests_of("r"))
    assert [take(batcher, 9) for _ in range(3)] == ["r", "n", ""]
    batcher.add(requests_of("n"), "topic")
    batcher.recall()
    assert [take(batcher, 9, may_start_new=False) for _ in range(2)] == ["s", ""]


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.floats(-1, 1)), max_size=50))
def test_models_that_keep_to_their_room_never_overfill_the_pool_nor_shut_another_out(steps):
    pool = Pool(10**6)
    for model, fraction in steps:
        pool.add(model, int(fraction * (max(0, pool.room(model)) if fraction > 0 else pool.held[model])))
        assert 0 <= pool.used <= pool.size
        assert pool.held[model] <= pool.share
        assert pool.room("newcomer") > 0
