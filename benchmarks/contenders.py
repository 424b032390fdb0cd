"""The programs that answer requests: inferstream, and its rivals in environments of their own."""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.rig import Rig, unique
from benchmarks.workloads import Workload
from inferstream.local.cache import cached, uv
from inferstream.local.process import Process, free_port

RIVALS = Path(__file__).with_name("rivals")


@dataclass
class Deployment:
    """The topics, group and port of one contender's run."""

    rig: Rig
    workload: Workload
    requests: str
    name: str = field(default_factory=lambda: unique("run"))
    port: int = field(default_factory=free_port)

    @property
    def replies(self) -> list[str]:
        first = f"{self.requests}.replies"  # requests name theirs, and outlive a run
        return [first] + [f"{first}.{n}" for n in range(1, self.workload.reply_topics)]

    @property
    def dead_letters(self) -> str:
        return f"{self.name}.dead-letters"

    def file(self, suffix: str) -> Path:
        return self.rig.folder / f"{self.name}.{suffix}"


class Contender:
    def command(self, deployment: Deployment) -> tuple[Sequence[str | Path], Mapping[str, str]]:
        """The command line, and what it needs in its environment."""
        raise NotImplementedError

    @contextmanager
    def run(self, deployment: Deployment) -> Iterator[Process]:
        command, settings = self.command(deployment)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("INFERSTREAM_")}
        environment, log = {**inherited, **settings}, deployment.file("log")
        process = Process("the contender", command, log, environment=environment, directory=deployment.rig.folder)
        try:
            yield process
        finally:
            process.stop(self.grace)

    grace = 0.0


@dataclass(frozen=True)
class Inferstream(Contender):
    """Default settings, but for `settings`: tables of the configuration, in which `model` stands for every model's."""

    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    grace = 30.0  # it has shared memory to hand back, and perhaps a transaction to commit

    def configure(self, deployment: Deployment) -> Path:
        tables = deployment.workload.tables(deployment.requests, deployment.replies[0])
        tables["topics"]["dead_letters"] = deployment.dead_letters
        tables["kafka"] = {"bootstrap_servers": deployment.rig.bootstrap, "group": deployment.name}
        tables["triton"] = {"url": deployment.rig.triton}
        tables["web"] = {"port": deployment.port}
        for name, settings in self.settings.items():
            for table in tables["models"].values() if name == "model" else [tables.setdefault(name, {})]:
                table.update(settings)
        deployment.file("toml").write_bytes(msgspec.toml.encode(tables))
        return deployment.file("toml")

    def command(self, deployment: Deployment) -> tuple[Sequence[str | Path], Mapping[str, str]]:
        return [sys.executable, "-m", "inferstream", "worker", "--config", self.configure(deployment)], {}


@dataclass(frozen=True)
class Rival(Contender):
    """`arguments` of Python, in the environment that rivals/requirements/`requirements`.txt pins, or else in ours."""

    arguments: str
    requirements: str | None = None

    def command(self, deployment: Deployment) -> tuple[Sequence[str | Path], Mapping[str, str]]:
        python = _environment(self.requirements) / "bin/python" if self.requirements else sys.executable
        return [python, *self.arguments.split()], {
            "PYTHONPATH": str(RIVALS),
            "BOOTSTRAP": deployment.rig.bootstrap,
            "TRITON": deployment.rig.triton,
            "REQUESTS": deployment.requests,
            "REPLIES": deployment.replies[0],
            "GROUP": deployment.name,
            "MODEL": deployment.workload.model.name,
            "PORT": str(deployment.port),
            **deployment.workload.rival_settings,
        }


def _environment(name: str) -> Path:
    requirements = RIVALS / "requirements" / f"{name}.txt"

    def create(folder: Path) -> None:
        print(f"Installing {name} into {folder}", file=sys.stderr)
        uv("venv", "--python", sys.executable if sys.version_info < (3, 13) else "3.12", folder)  # Bytewax's newest
        uv("pip", "install", "--compile-bytecode", "--python", folder / "bin/python", "-r", requirements)

    return cached(f"rival-{name}-{hashlib.sha256(requirements.read_bytes()).hexdigest()[:12]}", create)


INFERSTREAM = Inferstream()
HAND_LOOP = Rival("-m hand_loop")
BYTEWAX = Rival("-m bytewax.run bytewax_flow", "bytewax")
QUIX = Rival("-m quix_sink", "quix")
FAUST = Rival("-m faust_take worker --without-web", "faust")
