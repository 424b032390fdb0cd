"""Every case: inferstream first, then what it is compared with, then any other rivals."""

from dataclasses import dataclass, field

from benchmarks.contenders import BYTEWAX, FAUST, HAND_LOOP, INFERSTREAM, QUIX
from benchmarks.drain import Drain
from benchmarks.trial import Trial
from benchmarks.workloads import Floats, Photographs, Workload


@dataclass(frozen=True)
class Case:
    title: str
    trials: dict[str, Trial]
    ratios: dict[str, float] = field(default_factory=dict)
    """Targets for the first trial's figures, as multiples of the second's."""
    limits: dict[str, float] = field(default_factory=dict)
    """Targets for the first trial's figures themselves."""


def headline(title: str, workload: Workload, shares: list[float], **ratios: float) -> Case:
    rivals = {"hand_loop": HAND_LOOP, "bytewax": BYTEWAX, "quix": QUIX, "faust": FAUST}
    trials = {name: Drain(workload, rival, share) for (name, rival), share in zip(rivals.items(), shares, strict=True)}
    return Case(title, {"inferstream": Drain(workload, INFERSTREAM), **trials}, ratios, {"memory": 400})


MSGPACK, JSON, JPEG = Floats(count=600_000), Floats(count=400_000, encoding="json"), Photographs(count=4000)

HEADLINE = {
    "msgpack": headline("32 floats, MessagePack", MSGPACK, [1, 0.5, 0.5, 0.05], rate=1.5, per_cpu=1.25),
    "json": headline("32 floats, JSON", JSON, [0.4, 0.4, 0.4, 0.05], rate=3, per_cpu=3),
    "jpeg": headline("640x480 JPEG to a classifier", JPEG, [0.2] * 4, rate=5, per_cpu=3),
}
CASES = HEADLINE
SUITES = {"headline": HEADLINE, "main": HEADLINE}
