"""A figure counts only if every request got exactly one right reply."""

from collections.abc import Iterable

from benchmarks.rig import Record
from benchmarks.workloads import Workload, WrongReplyError


def check(workload: Workload, count: int, replies: Iterable[tuple[int, Record]]) -> None:
    """`replies` are those to the first `count` requests, each with the position of its topic among the reply topics."""
    answered = bytearray(count)
    for topic, reply in replies:
        try:
            number = int(reply.key[1:])
            if not 0 <= number < count or reply.key != workload.key(number):
                raise WrongReplyError("no request has this key")
            if answered[number]:
                raise WrongReplyError("a second reply")
            if topic != number % workload.reply_topics:
                raise WrongReplyError("in the wrong topic")
            workload.check(number, reply)
        except (WrongReplyError, ValueError, TypeError, LookupError) as error:
            raise WrongReplyError(f"reply {reply.key!r}: {error}; it holds {reply.value[:300]!r}") from error
        answered[number] = True
    if missing := answered.count(0):
        raise WrongReplyError(f"{missing} of {count} requests have no reply, first number {answered.index(0)}")
