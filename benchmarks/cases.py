"""Every case: inferstream first, then what it is compared with, then any other rivals."""

import sys
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks.calls import Calls, Interface, async_client, bare_http, bare_kafka, blocking_client
from benchmarks.commands import COMMANDS, PROGRAM, Put, Send, StartUp
from benchmarks.contenders import (
    BYTEWAX,
    FAUST,
    GATEWAY,
    HAND_LOOP,
    HAS_JVM,
    INFERSTREAM,
    MLSERVER,
    QUIX,
    Inferstream,
    JvmRival,
    Replay,
    Watched,
)
from benchmarks.drain import BusyDrain, Drain, Release, RowDrain
from benchmarks.engines import BUSY_BATCH
from benchmarks.floor import TritonAlone
from benchmarks.formats import CortexWork, Events, Frames, MlserverRequests, RegisteredEvents, SeldonRequests
from benchmarks.paced import Delay, Soak
from benchmarks.tasks import Classification, ClassificationByHash, Embedding, Yolo
from benchmarks.trial import Trial
from benchmarks.workloads import Copies, Floats, Rows, Workload


@dataclass(frozen=True)
class Case:
    title: str
    trials: dict[str, Trial]
    """By label, whose first word `--only` looks at."""
    ratios: dict[str, float] = field(default_factory=dict)
    """Targets for the first trial's figures, as multiples of the rival's."""
    limits: dict[str, float] = field(default_factory=dict)
    """Targets for the figures of each of our trials."""
    margins: dict[str, float] = field(default_factory=dict)
    """How much the first trial's figures may exceed the rival's."""
    rival: str = ""
    """The label of the trial that `ratios` and `margins` refer to, if it is not the second."""


def against_loop(
    title: str, workload: Workload, share: float, ours: Inferstream = INFERSTREAM, **ratios: float
) -> Case:
    """`share` is the part of the backlog that the hand-written loop gets."""
    return Case(title, {"inferstream": Drain(workload, ours), "hand_loop": Drain(workload, HAND_LOOP, share)}, ratios)


def on_jvm(workload: Workload, share: float, threads: int = 1) -> dict[str, Trial]:
    """`share` is to make a run last about 40 seconds, since the JIT needs up to 20."""
    classes = {"java_loop": "JavaLoop", "flink": "FlinkJob"} if HAS_JVM else {}
    return {name: Drain(workload, JvmRival(f"rivals.{main} {threads}"), share) for name, main in classes.items()}


def against_all(
    title: str, workload: Workload, shares: list[float], jvm: dict[str, Trial], rival: str = "", **ratios: float
) -> Case:
    rivals = {"hand_loop": HAND_LOOP, "bytewax": BYTEWAX, "quix": QUIX, "faust": FAUST}
    trials = {name: Drain(workload, rival, share) for (name, rival), share in zip(rivals.items(), shares, strict=True)}
    return Case(
        title, {"inferstream": Drain(workload, INFERSTREAM), **trials, **jvm}, ratios, {"memory": 300}, rival=rival
    )


def against_plain(title: str, workload: Workload, ours: Inferstream = INFERSTREAM, **ratios: float) -> Case:
    """Against our own rate on the first headline workload."""
    return Case(title, {"inferstream": Drain(workload, ours), "inferstream plain": Drain(MSGPACK, INFERSTREAM)}, ratios)


def against_default(title: str, workload: Classification) -> Case:
    fast, default = Drain(replace(workload, fast=True), INFERSTREAM), Drain(workload, INFERSTREAM)
    return Case(title, {"inferstream fast": fast, "inferstream": default})


def against_triton(title: str, workload: Workload) -> Case:
    return Case(title, {"inferstream": Drain(workload, INFERSTREAM), "triton_alone": TritonAlone(workload.model)})


def many_against_one(title: str, interface: Interface, **ratios: float) -> Case:
    many, one = Calls(MSGPACK, SERVING, interface, 50, 20_000), Calls(MSGPACK, SERVING, interface, 1, 1000)
    return Case(title, {"inferstream 50 callers": many, "inferstream 1 caller": one}, ratios)


def against_copying(title: str, count: int, size: int) -> Case:
    return Case(title, {"inferstream": Put(count, size), "hash_and_copy": Put(count, size, "hash_and_copy.py")})


MSGPACK, JSON, JPEG = Floats(count=600_000), Floats(count=400_000, encoding="json"), Classification(count=4000)
FULL_HD, PHONE = replace(JPEG, count=1500, size=(1920, 1080)), replace(JPEG, count=400, variants=7, size=(4000, 3000))
PEER, BUSY = MlserverRequests(count=100_000), Floats(count=20_000, engine="busy")
CACHING = Inferstream({"model": {"cache": "64MiB"}})
SERVING = Inferstream({"web": {"infer": True}})
NO_SHARED_MEMORY = Inferstream({"triton": {"shared_memory": False}})
EXACTLY_ONCE = Inferstream({"kafka": {"delivery": "exactly_once"}})
DELAY_RIVALS = {"inferstream": INFERSTREAM, "bytewax": BYTEWAX, "hand_loop": HAND_LOOP}
JVM_JPEG = on_jvm(JPEG, 6, threads=2)

HEADLINE = {
    "msgpack": against_all(
        "32 floats, MessagePack", MSGPACK, [1, 0.6, 0.3, 0.03], on_jvm(MSGPACK, 25), rate=1.6, per_cpu=1.4
    ),
    "json": against_all("32 floats, JSON", JSON, [0.3, 0.3, 0.3, 0.04], on_jvm(JSON, 20), rate=3, per_cpu=2.8),
    "jpeg": against_all("640x480 JPEG to a classifier", JPEG, [0.2] * 4, JVM_JPEG, "flink", rate=1.6, per_cpu=1.6),
}

FEATURES = {
    "jpeg-fast": Case(
        "640x480 JPEG, `fast = true`",
        {"inferstream fast": Drain(replace(JPEG, fast=True), INFERSTREAM), "inferstream": Drain(JPEG, INFERSTREAM)}
        | ({"flink": JVM_JPEG["flink"]} if HAS_JVM else {}),
        {"rate": 2.2},
        rival="flink",
    ),
    "rows": Case(
        "32 rows of 32 floats in each request, against one row",
        {
            "inferstream": RowDrain(Rows(count=100_000, rows=32), INFERSTREAM),
            "inferstream plain": RowDrain(MSGPACK, INFERSTREAM),
        },
    ),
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
            "inferstream": Calls(MSGPACK, SERVING, bare_http, callers=64, count=20_000),
            "gateway": Calls(MSGPACK, GATEWAY, bare_http, callers=64, count=5000),
        },
        {"rate": 2},
    ),
    "events": against_loop("JSON events, 32 of 50 fields", Events(count=250_000), 0.4, rate=2.5),
    "mlserver": Case(
        "MLServer's format, against its own Kafka server",
        {"inferstream": Release(PEER, INFERSTREAM), "mlserver": Release(PEER, MLSERVER, 0.05)},
        {"rate": 10},
    ),
    "watched": against_plain("Metrics and status page read every second", MSGPACK, Watched(), rate=0.97),
}

SWEEP = {
    "1080p": against_loop("1920x1080 JPEG", FULL_HD, 0.2),
    "12-megapixels": against_loop("4000x3000 JPEG", PHONE, 0.5),
    "1080p-fast": against_default("1920x1080 JPEG, `fast = true`", FULL_HD),
    "12-megapixels-fast": against_default("4000x3000 JPEG, `fast = true`", PHONE),
    "png": against_loop("640x480 PNG", replace(JPEG, count=1200, variants=31, file="PNG"), 0.4),
    "no-shared-memory": against_loop("JPEG, `shared_memory = false`", JPEG, 0.2, NO_SHARED_MEMORY),
    "uint8": Case(
        "JPEG, `shared_memory = false`, an engine that takes UINT8",
        {
            "inferstream": Drain(replace(JPEG, uint8=True), NO_SHARED_MEMORY),
            "hand_loop FP32": Drain(JPEG, HAND_LOOP, 0.2),
            "hand_loop UINT8": Drain(replace(JPEG, uint8=True), HAND_LOOP, 0.2),
        },
    ),
    "detection-1080p": against_loop("YOLO detection, 1920x1080", Yolo(count=600, size=(1920, 1080)), 0.25),
    "exactly-once": against_loop("MessagePack, `exactly_once`", MSGPACK, 1, EXACTLY_ONCE, rate=1.5, per_cpu=1.3),
    "delay": Case(
        "Delay at 200 requests a second",
        {name: Delay(MSGPACK, contender, 200) for name, contender in DELAY_RIVALS.items()},
        {"mean": 0.333},
    ),
    "delay-20000": Case(
        "Delay at 20,000 requests a second",
        {name: Delay(MSGPACK, DELAY_RIVALS[name], 20_000) for name in ("inferstream", "hand_loop")},
        {"mean": 1, "p99": 1},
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
    "20-models": against_plain("20 models mixed on one topic", replace(MSGPACK, models=20), rate=0.75),
    "100-models": against_plain("100 models mixed on one topic", replace(MSGPACK, count=300_000, models=100), rate=0.6),
    "malformed": against_plain("1% malformed requests", replace(MSGPACK, malformed_every=100), rate=0.7),
    "reply-topics": against_plain("50 reply topics", replace(MSGPACK, count=300_000, reply_topics=50), rate=0.75),
    "routed": against_plain("Replies to a partition named in a header", replace(MSGPACK, routed=True)),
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
    "triton-floor": against_triton("32 floats, against Triton called directly", MSGPACK),
    "triton-floor-jpeg": against_triton("640x480 JPEG, against Triton called directly with ready tensors", JPEG),
}

CORTEX = CortexWork(count=0)
CORTEX_SERVING = Inferstream({"web": {"infer": True, "aliases": {CORTEX.alias: CORTEX.model.name}}})

FORMATS = {
    "cortex": Case(
        "Cortex's format over HTTP with 64 callers, against our own",
        {
            "inferstream": Calls(CORTEX, CORTEX_SERVING, bare_http, callers=64, count=20_000),
            "inferstream plain": Calls(MSGPACK, SERVING, bare_http, callers=64, count=20_000),
        },
    ),
    "seldon": against_loop("Seldon's format, protobuf", SeldonRequests(count=250_000), 1, rate=1.2),
    "msgpack-events": against_loop("MessagePack events", Events(count=250_000, encoding="msgpack"), 0.6),
    "avro": against_loop("Avro events", RegisteredEvents(count=80_000, kind="avro"), 1, rate=1.2),
    "protobuf": against_loop("Protobuf events", RegisteredEvents(count=200_000, kind="protobuf"), 0.6, rate=1.2),
    "frames": Case(
        "Bare JPEG files, against the same in requests",
        {"inferstream bare": Drain(Frames(count=JPEG.count), INFERSTREAM), "inferstream": Drain(JPEG, INFERSTREAM)},
    ),
}

INTERFACES = {
    "replay": against_plain("Replay, against the worker", MSGPACK, Replay(), rate=0.9),
    "threads": many_against_one("The blocking client", blocking_client, rate=10),
    "tasks": many_against_one("The asyncio client", async_client, rate=10),
    "http-threads": many_against_one("The blocking client over HTTP", partial(blocking_client, over_http=True)),
    "http-tasks": many_against_one("The asyncio client over HTTP", partial(async_client, over_http=True)),
    "lone-call": Case(
        "A lone call, against the raw round trip",
        {
            label: Calls(MSGPACK, INFERSTREAM, interface, callers=1, count=1500)
            for label, interface in [
                ("inferstream", blocking_client),
                ("raw", bare_kafka),
                ("inferstream asyncio", async_client),
            ]
        },
        margins={"mean": 2},
    ),
    "send-rows": Case(
        "`send` of rows, start-up included",
        {f"inferstream {suffix}": Send(replace(JSON, count=50_000), suffix) for suffix in (".csv", ".jsonl")},
    ),
    "send-pictures": Case(
        "`send` of a folder of JPEG files, start-up included, against the worker on a backlog",
        {"inferstream send": Send(JPEG, ".jpg"), "inferstream worker": Drain(JPEG, INFERSTREAM)},
    ),
    "by-hash": Case(
        "JPEG files in a store, against the same in their requests",
        {
            "inferstream by hash": Drain(ClassificationByHash(count=JPEG.count), INFERSTREAM),
            "inferstream inline": Drain(JPEG, INFERSTREAM),
        },
    ),
    "put-small": against_copying("`store put` of 100 kB files, start-up included", 3000, 100_000),
    "put-large": against_copying("`store put` of 64 MB files, start-up included", 16, 64_000_000),
    "start-up": Case(
        "Start-up",
        {f"inferstream {name} --help": StartUp((PROGRAM, name, "--help")) for name in COMMANDS}
        | {"python alone": StartUp((sys.executable, "-c", ""))},
        limits={"start": 500},
    ),
    "import": Case(
        "Starting Python and importing the client",
        {"inferstream": StartUp((sys.executable, "-c", "import inferstream.client"))},
        limits={"start": 300},
    ),
}

SOAK = Case("Half of full load, for a long time", {"inferstream": Soak(MSGPACK, INFERSTREAM)}, limits={"growth": 5})

MAIN, WIDE = HEADLINE | FEATURES, SWEEP | FORMATS | INTERFACES
CASES = MAIN | WIDE | {"soak": SOAK}
SUITES = {"headline": HEADLINE, "main": MAIN, "wide": WIDE, "all": MAIN | WIDE}
