"""Every case: inferstream first, then what it is compared with, then any other rivals."""

from dataclasses import dataclass, field, replace

from benchmarks.calls import Calls, Http
from benchmarks.contenders import (
    BYTEWAX,
    FAUST,
    GATEWAY,
    HAND_LOOP,
    INFERSTREAM,
    MLSERVER,
    QUIX,
    Inferstream,
    Watched,
)
from benchmarks.drain import BusyDrain, Drain, Release
from benchmarks.engines import BUSY_BATCH
from benchmarks.paced import Delay, Soak
from benchmarks.tasks import Classification, Embedding, Yolo
from benchmarks.trial import Trial
from benchmarks.workloads import Copies, Events, Floats, MlserverRequests, Workload


@dataclass(frozen=True)
class Case:
    title: str
    trials: dict[str, Trial]
    """By label, whose first word `--only` looks at."""
    ratios: dict[str, float] = field(default_factory=dict)
    """Targets for the first trial's figures, as multiples of the second's."""
    limits: dict[str, float] = field(default_factory=dict)
    """Targets for the first trial's figures themselves."""


def against_loop(
    title: str, workload: Workload, share: float, ours: Inferstream = INFERSTREAM, **ratios: float
) -> Case:
    """`share` is the part of the backlog that the hand-written loop gets."""
    return Case(title, {"inferstream": Drain(workload, ours), "hand_loop": Drain(workload, HAND_LOOP, share)}, ratios)


def against_all(title: str, workload: Workload, shares: list[float], **ratios: float) -> Case:
    rivals = {"hand_loop": HAND_LOOP, "bytewax": BYTEWAX, "quix": QUIX, "faust": FAUST}
    trials = {name: Drain(workload, rival, share) for (name, rival), share in zip(rivals.items(), shares, strict=True)}
    return Case(title, {"inferstream": Drain(workload, INFERSTREAM), **trials}, ratios, {"memory": 400})


def against_plain(title: str, workload: Workload, ours: Inferstream = INFERSTREAM, **ratios: float) -> Case:
    """Against our own rate on the first headline workload."""
    return Case(title, {"inferstream": Drain(workload, ours), "inferstream plain": Drain(MSGPACK, INFERSTREAM)}, ratios)


MSGPACK, JSON, JPEG = Floats(count=600_000), Floats(count=400_000, encoding="json"), Classification(count=4000)
PEER, BUSY = MlserverRequests(count=100_000), Floats(count=20_000, engine="busy")
CACHING = Inferstream({"model": {"cache": "64MiB"}})
SERVING = Inferstream({"web": {"infer": True}})
NO_SHARED_MEMORY = Inferstream({"triton": {"shared_memory": False}})
EXACTLY_ONCE = Inferstream({"kafka": {"delivery": "exactly_once"}})
DELAY_RIVALS = {"inferstream": INFERSTREAM, "bytewax": BYTEWAX, "hand_loop": HAND_LOOP}

HEADLINE = {
    "msgpack": against_all("32 floats, MessagePack", MSGPACK, [1, 0.6, 0.3, 0.03], rate=1.5, per_cpu=1.25),
    "json": against_all("32 floats, JSON", JSON, [0.3, 0.3, 0.3, 0.04], rate=3, per_cpu=3),
    "jpeg": against_all("640x480 JPEG to a classifier", JPEG, [0.2] * 4, rate=5, per_cpu=3),
}

FEATURES = {
    "detection": against_loop("YOLO detection, 640x640, 80 classes", Yolo(count=1000), 0.3, rate=3),
    "masks": against_loop("YOLO instance masks", Yolo(count=600, masks=True), 0.3, rate=3),
    "embedding": against_loop("Sentence embeddings", Embedding(count=30_000), 0.4, rate=2),
    "cache": Case(
        "The result cache, on 640x480 JPEG",
        {
            "inferstream hit": Drain(replace(JPEG, count=15_000), CACHING),
            "inferstream miss": Drain(replace(JPEG, all_different=True), CACHING),
        },
        {"rate": 10},
    ),
    "http": Case(
        "HTTP with 64 callers, against one Triton call for each request",
        {
            "inferstream": Calls(MSGPACK, SERVING, Http(), callers=64, count=20_000),
            "gateway": Calls(MSGPACK, GATEWAY, Http(), callers=64, count=5000),
        },
        {"rate": 2},
    ),
    "events": against_loop("JSON events, 32 of 50 fields", Events(count=250_000), 0.4, rate=2),
    "mlserver": Case(
        "MLServer's format, against its own Kafka server",
        {"inferstream": Release(PEER, INFERSTREAM), "mlserver": Release(PEER, MLSERVER, 0.05)},
        {"rate": 10},
    ),
    "watched": against_plain("Metrics and status page read every second", MSGPACK, Watched(), rate=0.97),
}

WIDE = {
    "1080p": against_loop("1920x1080 JPEG", replace(JPEG, count=1500, size=(1920, 1080)), 0.2, rate=5, per_cpu=3),
    "12-megapixels": against_loop("4000x3000 JPEG", replace(JPEG, count=400, variants=7, size=(4000, 3000)), 0.5),
    "png": against_loop("640x480 PNG", replace(JPEG, count=1200, variants=31, file="PNG"), 0.4),
    "no-shared-memory": against_loop("JPEG, `shared_memory = false`", JPEG, 0.2, NO_SHARED_MEMORY, rate=3, per_cpu=2.2),
    "uint8": Case(
        "JPEG, `shared_memory = false`, an engine that takes UINT8",
        {
            "inferstream": Drain(replace(JPEG, uint8=True), NO_SHARED_MEMORY),
            "hand_loop FP32": Drain(JPEG, HAND_LOOP, 0.2),
            "hand_loop UINT8": Drain(replace(JPEG, uint8=True), HAND_LOOP, 0.2),
        },
        {"rate": 5},
    ),
    "detection-1080p": against_loop("YOLO detection, 1920x1080", Yolo(count=600, size=(1920, 1080)), 0.25),
    "exactly-once": against_loop("MessagePack, `exactly_once`", MSGPACK, 1, EXACTLY_ONCE, rate=1.25),
    "delay": Case(
        "Delay at 200 requests a second",
        {name: Delay(MSGPACK, contender, 200) for name, contender in DELAY_RIVALS.items()},
        {"mean": 0.333, "p99": 1},
    ),
    "load": Case(
        "Delay against load",
        {
            f"{name} at {load:,}": Delay(MSGPACK, contender, load, seconds=4)
            for load in (200, 1000, 5000, 20_000, 40_000)
            for name, contender in DELAY_RIVALS.items()
        },
    ),
    "busy": Case(
        "A model that sleeps like a busy GPU",
        {"inferstream": BusyDrain(BUSY, INFERSTREAM), "hand_loop": BusyDrain(BUSY, HAND_LOOP)},
        limits={"busy": 95, "batch": 0.98 * BUSY_BATCH},
    ),
    "20-models": against_plain("20 models mixed on one topic", replace(MSGPACK, models=20), rate=0.7),
    "100-models": against_plain("100 models mixed on one topic", replace(MSGPACK, count=300_000, models=100)),
    "malformed": against_plain("1% malformed requests", replace(MSGPACK, malformed_every=100), rate=0.7),
    "reply-topics": against_plain("50 reply topics", replace(MSGPACK, count=300_000, reply_topics=50)),
    "1-partition": against_loop("1 partition", replace(MSGPACK, partitions=1), 1),
    "256-partitions": against_loop("256 partitions", replace(MSGPACK, partitions=256), 1),
    "100-bytes": against_loop("Requests of 100 bytes", replace(MSGPACK, width=8), 1),
    "8-megabytes": against_loop("Requests of 8 MB", Floats(count=200, variants=5, width=2_000_000), 1),
    "zstd": against_loop("A topic compressed with zstd", replace(JSON, compression="zstd"), 0.3),
    "gzip": against_loop("A topic compressed with gzip", replace(MSGPACK, compression="gzip"), 1),
    "floor": Case(
        "Against a loop that only copies records",
        {"inferstream": Drain(MSGPACK, INFERSTREAM), "copy_loop": Drain(Copies(count=MSGPACK.count), HAND_LOOP)},
    ),
}

SOAK = Case("Half of full load, for a long time", {"inferstream": Soak(MSGPACK, INFERSTREAM)}, limits={"growth": 5})

CASES = HEADLINE | FEATURES | WIDE | {"soak": SOAK}
SUITES = {"headline": HEADLINE, "main": HEADLINE | FEATURES, "wide": WIDE, "all": HEADLINE | FEATURES | WIDE}
