"""Kafka, Triton and a worker, started together and stopped together."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any, NoReturn

import msgspec

from inferstream.config.loading import load_config, parse, read_toml
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.local import kafka, models, triton
from inferstream.local.process import HOST, Process, Server, free_port
from inferstream.local.progress import Steps
from inferstream.schemas.limits import Limits
from inferstream.schemas.units import Location, Secret

# How a user's configuration reaches, and logs in to, other servers than these.
_REPLACED = {
    "kafka": ("bootstrap_servers", "tls", "sasl", "options"),
    "triton": ("url", "tls", "headers"),
    "web": ("host", "port", "token"),
}
_LARGE_RECORDS = {"message.max.bytes": str(int(Limits().record))}  # Kafka's 1 MiB is less than a phone's photograph.


class Worker(Server):
    """`inferstream worker`, ready when its `/readyz` says so."""

    name = "The worker"

    def __init__(self, config: Path, port: int) -> None:
        self.config = config
        self.port = port
        # Variables meant for a real deployment must not send this worker there.
        self._environment = {name: text for name, text in os.environ.items() if not name.startswith("INFERSTREAM_")}

    def settings(self) -> Config:
        return load_config(self.config, self._environment)

    def start(self) -> None:
        try:
            super().start()
        except SetupError as error:
            # Where the worker has named a mistake in its configuration, the rest of its log only hides that.
            _, named, mistake = str(error).rpartition("\nError: ")
            if named:
                raise SetupError(mistake) from error
            raise

    def _spawn(self) -> Process:
        command = [sys.executable, "-P", "-m", "inferstream", "worker", "--config", str(self.config)]
        return Process(self.name, command, self.config.with_name("worker.log"), environment=self._environment)

    def _ready(self) -> bool:
        with closing(HTTPConnection(HOST, self.port, timeout=5)) as connection:
            try:
                connection.request("GET", "/readyz")
                return connection.getresponse().status == 200
            except (OSError, HTTPException):
                return False


@dataclass(frozen=True)
class Stack:
    directory: Path
    kafka: kafka.Kafka
    triton: triton.Triton
    worker: Worker

    def watch(self) -> NoReturn:
        """Block until a server ends, and raise with its log."""
        while True:
            for server in *self.kafka.nodes, self.triton, self.worker:
                if server.process and not server.running:
                    raise server.process.failure(f"exited with status {server.process.returncode}")
            time.sleep(0.2)


@contextmanager
def local_stack(
    repository: Path | None = None,
    config: Path | None = None,
    *,
    kafka_port: int | None = None,
    triton_port: int | None = None,
    web_port: int | None = None,
) -> Iterator[Stack]:
    """Serve `repository`, by default the demo's models, with the settings in `config`. Nothing outlasts the block."""
    tables = _portable(config) if config else {}
    with ExitStack() as exits:
        directory = Path(exits.enter_context(TemporaryDirectory(prefix="inferstream-")))
        stack = Stack(
            directory,
            kafka.Kafka(directory / "kafka", port=kafka_port, properties=_LARGE_RECORDS),
            triton.Triton(repository or directory / "models", port=triton_port, log=directory / "triton.log"),
            Worker(directory / "inferstream.toml", web_port or free_port()),
        )
        exits.callback(stack.kafka.kill)  # its data is about to be deleted
        exits.callback(stack.triton.stop)
        exits.callback(stack.worker.stop)
        with Steps() as steps:
            _download(steps, demo=repository is None)
            with steps.step(f"Starting Kafka {kafka.VERSION} and Triton {triton.VERSION}"):
                stack.kafka.nodes[0].launch()
                if repository is None:
                    tables["models"] = models.write_repository(stack.triton.repository) | tables.get("models", {})
                stack.triton.start()
                stack.kafka.start()
            tables["models"] = _servable(stack.triton, tables.get("models", {}), steps)
            tables.setdefault("kafka", {})["bootstrap_servers"] = stack.kafka.bootstrap_servers
            tables.setdefault("triton", {})["url"] = stack.triton.url
            tables.setdefault("topics", {})["create"] = True
            tables.setdefault("web", {})["port"] = stack.worker.port
            stack.worker.config.write_bytes(msgspec.toml.encode(tables))
            with steps.step("Starting the worker"):
                stack.worker.start()
        yield stack


def _download(steps: Steps, *, demo: bool) -> None:
    """Fetch what the cache lacks, side by side."""
    downloads: dict[str, Callable[[], object]] = {
        "Kafka from Maven Central": kafka.install,
        "Triton from PyPI": lambda: (triton.install(), triton.install_environment()),
    }
    if demo:
        downloads |= {
            f"ResNet-{models.DEMO_DEPTH} from Hugging Face": lambda: models.resnet_onnx(models.DEMO_DEPTH),
            "all-MiniLM-L6-v2 from Hugging Face": models.minilm_onnx,
            "photographs from scikit-image": models.photographs,
        }
    outcomes: SimpleQueue[Exception | None] = SimpleQueue()

    def run(name: str) -> None:
        try:
            with steps.step(f"Fetching {name}"):
                downloads[name]()
        except Exception as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    for name in downloads:  # daemons, where an executor would make Ctrl-C wait for every download
        Thread(target=run, args=[name], daemon=True).start()
    for _ in downloads:
        if error := outcomes.get():
            raise error


def _servable(server: triton.Triton, configured: dict[str, Any], steps: Steps) -> dict[str, Any]:
    """The configured tables, and an empty one for every other model that Triton loaded."""
    loaded, failed = server.models()
    wanted = {table.get("triton_model", name) for name, table in configured.items()}
    problems = {name: f"{server.repository} has no model {name!r}" for name in wanted - loaded}
    problems |= {name: f"Triton cannot load {name!r}: {reason}" for name, reason in failed.items()}
    if fatal := [problem for name, problem in problems.items() if name in wanted or not loaded]:
        raise SetupError("; ".join(fatal))
    if not loaded:
        raise SetupError(
            f"{server.repository} holds no models; add one with "
            f"`inferstream engine build MODEL.onnx --repository {server.repository} --cpu`"
        )
    for problem in problems.values():
        steps.console.print(f"! {problem}", style="yellow", markup=False, soft_wrap=True)
    return {name: {} for name in sorted(loaded - wanted)} | configured


def _portable(config: Path) -> dict[str, Any]:
    """A user's configuration, in a form that holds in another folder and for the local servers."""
    tables, folder = read_toml(config), config.absolute().parent
    for name, keys in _REPLACED.items():  # before they are read: production's secrets are not on this machine
        if isinstance(tables.get(name), dict):
            tables[name] = {key: value for key, value in tables[name].items() if key not in keys}
    portable: dict[str, Any] = _with_absolute_paths(tables, parse(tables, Config, folder), folder)
    return portable


def _with_absolute_paths(written: Any, parsed: Any, folder: Path) -> Any:
    if isinstance(parsed, msgspec.Struct):
        parsed = {field.encode_name: getattr(parsed, field.name) for field in msgspec.structs.fields(parsed)}
    if isinstance(written, dict) and isinstance(parsed, dict):
        return {key: _with_absolute_paths(value, parsed.get(key), folder) for key, value in written.items()}
    if isinstance(parsed, list):
        items = written if isinstance(written, list) else [written]
        return [_with_absolute_paths(*pair, folder) for pair in zip(items, parsed, strict=True)]
    if isinstance(parsed, Secret) and isinstance(written, dict) and "file" in written:
        return {"file": str(parse(written["file"], Path, folder))}
    return str(parsed) if isinstance(parsed, Path | Location) else written
