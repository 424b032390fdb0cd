"""The programs that answer requests: inferstream, and its rivals in environments of their own."""

import hashlib
import os
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.rig import Rig, unique
from benchmarks.workloads import Workload
from inferstream.local.cache import cached, uv
from inferstream.local.process import Process, free_port

RIVALS = Path(__file__).with_name("rivals")
HAS_JVM = all(map(shutil.which, ["java", "javac", "mvn"]))


@dataclass
class Deployment:
    """The topics, group and port of one contender's run."""

    rig: Rig
    workload: Workload
    requests: str = ""
    name: str = field(default_factory=lambda: unique("run"))
    port: int = field(default_factory=free_port)

    def __post_init__(self) -> None:
        self.requests = self.requests or self.workload.topics(self.name)[0]

    @property
    def replies(self) -> list[str]:
        first = self.workload.topics(self.name)[1]
        return [first] + [f"{first}.{n}" for n in range(1, self.workload.reply_topics)]

    @property
    def dead_letters(self) -> str:
        return f"{self.name}.dead-letters"

    def get(self, path: str) -> bool:
        """Whether the contender serves that page."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=10)) as connection, suppress(OSError):
            connection.request("GET", path)
            response = connection.getresponse()
            response.read()
            return response.status == 200
        return False

    def file(self, suffix: str) -> Path:
        return self.rig.folder / f"{self.name}.{suffix}"


class Contender:
    grace = 0.0
    """How long it gets to stop."""

    def readiness(self, deployment: Deployment) -> str:
        """The page that tells whether it is ready, if it has one."""
        return "/readyz"

    def wait_ready(self, deployment: Deployment, process: Process) -> None:
        process.wait_until(lambda: deployment.get(self.readiness(deployment)))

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


class Replay(Inferstream):
    def command(self, deployment: Deployment) -> tuple[Sequence[str | Path], Mapping[str, str]]:
        config = self.configure(replace(deployment, name=unique("live")))  # a replay refuses the live reply topic
        return [sys.executable, "-m", "inferstream", "replay", "--config", config, "--to", deployment.replies[0]], {}


class Watched(Inferstream):
    """With its metrics and its status page both read every second, more often than Prometheus or a browser would."""

    @contextmanager
    def run(self, deployment: Deployment) -> Iterator[Process]:
        stop, answers = threading.Event(), []

        def watch() -> None:
            while not stop.wait(1):
                answers.append(deployment.get("/metrics") and deployment.get("/status.json"))

        with super().run(deployment) as process:
            threading.Thread(target=watch, daemon=True).start()
            try:
                yield process
            finally:
                stop.set()
        if not any(answers):
            raise process.failure("served no metrics or status")


@dataclass(frozen=True)
class Rival(Contender):
    """`arguments` of Python, in the environment that rivals/requirements/`requirements`.txt pins, or else in ours."""

    arguments: str
    requirements: str | None = None

    def command(self, deployment: Deployment) -> tuple[Sequence[str | Path], Mapping[str, str]]:
        python = _environment(self.requirements) / "bin/python" if self.requirements else sys.executable
        return [python, *self.arguments.split()], self.settings(deployment)

    def settings(self, deployment: Deployment) -> dict[str, str]:
        return {
            "PYTHONPATH": str(RIVALS),
            "BOOTSTRAP": deployment.rig.bootstrap,
            "TRITON": deployment.rig.triton,
            "REQUESTS": deployment.requests,
            "REPLIES": deployment.replies[0],
            "GROUP": deployment.name,
            "MODEL": deployment.workload.model.name,
            "BATCH": str(deployment.workload.model.max_batch),
            "PORT": str(deployment.port),
            **deployment.workload.rival_settings,
        }


class Mlserver(Rival):
    def readiness(self, deployment: Deployment) -> str:
        return f"/v2/models/{deployment.workload.model.name}/ready"


class JvmRival(Rival):
    """`arguments` of Java: a class of rivals/jvm, and what it takes."""

    def command(self, deployment: Deployment) -> tuple[Sequence[str | Path], Mapping[str, str]]:
        target = _jvm_build() / "target"
        options = ["-XX:+UseParallelGC", "-Xms512m", "-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        options += [f"-Djava.io.tmpdir={deployment.rig.folder}"]  # a killed Flink leaves its files behind
        classes = f"{target}/classes:{target}/dependency/*"
        return ["java", *options, "-cp", classes, *self.arguments.split()], self.settings(deployment)


def _jvm_build() -> Path:
    source = RIVALS / "jvm"

    def build(folder: Path) -> None:
        print(f"Building the JVM rivals in {folder}", file=sys.stderr)
        shutil.copytree(source, folder, dirs_exist_ok=True)
        Process("Maven", ["mvn", "-B", "-q", "package"], folder / "maven.log", directory=folder).finish(timeout=3600)

    content = b"".join(file.read_bytes() for file in sorted(source.rglob("*")) if file.is_file())
    return cached(f"rival-jvm-{hashlib.sha256(content).hexdigest()[:12]}", build)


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
MLSERVER = Mlserver("-m mlserver_runtime", "mlserver")
GATEWAY = Rival("-m gateway")
