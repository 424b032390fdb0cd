"""Watches over the lanes: brings models back up, and keeps one that stays down from holding up the others."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping

from inferstream.pipeline.lane import Lane
from inferstream.schemas.messages import Rejected
from inferstream.schemas.units import Duration
from inferstream.triton.endpoint import Endpoint

log = logging.getLogger(__name__)

_PROBE_SECONDS = 0.5


def watch_server(endpoint: Endpoint, lanes: Collection[Lane], closed: threading.Event) -> None:
    replicas = [(lane, replica) for lane in lanes for replica in lane.replicas if replica.endpoint is endpoint]
    while not closed.wait(_PROBE_SECONDS):
        if any(replica.busy or replica.problem for _, replica in replicas):
            endpoint.abandon_if_hung()
        for lane, replica in replicas:
            if replica.problem:
                lane.probe(replica)


def watch_queues(
    neighbours: Mapping[Lane, Collection[Lane]],
    grace: Duration,
    has_room: Callable[[str], bool],
    closed: threading.Event,
) -> None:
    """Fails the requests that are late, and those of a model that has held up its neighbours for over `grace`."""
    # The grace runs only while a neighbour is up, or a server that loads its models one by one would use it up.
    down_alone_since: dict[Lane, float] = {}
    while not closed.wait(_PROBE_SECONDS):
        for lane in neighbours:
            lane.expire()
            others = [replica for other in neighbours[lane] for replica in other.replicas] if lane.is_failing else []
            if not any(replica.is_ready() for replica in others):
                down_alone_since.pop(lane, None)
                continue
            if time.monotonic() - down_alone_since.setdefault(lane, time.monotonic()) < grace or has_room(lane.name):
                continue
            if not any(replica.is_healthy() for replica in others):
                del down_alone_since[lane]
            elif problem := lane.problem:
                message = f"model {lane.name!r} has been down for over {grace}: {problem}"
                count = lane.fail(lambda _: True, Rejected("model_unavailable", message, retryable=True).failure)
                log.error("Model %s holds up other models; %d of its requests become dead letters", lane.name, count)
