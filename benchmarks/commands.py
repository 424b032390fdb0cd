"""Commands that end by themselves, timed from start to exit."""

import hashlib
import json
import pkgutil
import random
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.contenders import INFERSTREAM, RIVALS
from benchmarks.trial import Bench, Figures
from benchmarks.workloads import Workload, require
from inferstream import cli
from inferstream.errors import SetupError

PROGRAM = Path(sys.executable).with_name("inferstream")
COMMANDS = [m.name.replace("_", "-") for m in pkgutil.iter_modules(cli.__path__) if not m.name.startswith("_")]


def _run(count: int, *command: str | Path) -> tuple[str, Figures]:
    """What a command printed, and the figures for the `count` things that it did."""
    start, cpu_before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    ended = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    seconds, cpu_seconds = time.monotonic() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before
    if ended.returncode:
        raise SetupError(f"{command[1]} exited with status {ended.returncode}: {ended.stderr[-2000:]}")
    return ended.stdout, {"rate": count / seconds, "per_cpu": count / cpu_seconds, "window": seconds}


@dataclass(frozen=True)
class StartUp:
    """The quickest of three runs."""

    command: tuple[str | Path, ...]

    def __call__(self, bench: Bench) -> Figures:
        return {"start": 1000 * min(_run(1, *self.command)[1]["window"] for _ in range(3))}


@dataclass(frozen=True)
class Send:
    """`inferstream send` of one file of rows, or of a folder of pictures. The CPU time is the command's."""

    workload: Workload
    suffix: str

    def __call__(self, bench: Bench) -> Figures:
        workload, count = self.workload, bench.scaled(self.workload.count)
        with (
            TemporaryDirectory() as folder,
            bench.deploy(workload) as deployment,
            INFERSTREAM.run(deployment) as worker,
        ):
            path = self._write(Path(folder), [workload.input(n % workload.variants) for n in range(count)])
            INFERSTREAM.wait_ready(deployment, worker)
            lines, figures = _run(
                count, PROGRAM, "send", "--config", deployment.file("toml"), workload.model.name, path
            )
        require(lines.count("\n") == count, "not one line for each input")
        for number, line in enumerate(lines.splitlines()):
            workload.verify(number % workload.variants, json.loads(line)["output"])
        return figures

    def _write(self, folder: Path, inputs: list[dict]) -> Path:
        path = folder / f"inputs{self.suffix}"
        if self.suffix == ".jsonl":
            path.write_text("".join(json.dumps(input) + "\n" for input in inputs))
        elif self.suffix == ".csv":
            heading = ",".join(f"x{column}" for column in range(len(inputs[0]["x"])))
            np.savetxt(path, [input["x"] for input in inputs], "%.7f", ",", header=heading, comments="")
        else:
            for number, input in enumerate(inputs):
                (folder / f"{number:06}{self.suffix}").write_bytes(input["image"])
            return folder
        return path


@dataclass(frozen=True)
class Put:
    """Stores files: with `inferstream store put`, or by `script`, a program that takes the same arguments."""

    count: int
    size: int
    script: str | None = None

    def __call__(self, bench: Bench) -> Figures:
        with TemporaryDirectory(dir=bench.rig.folder) as folder:
            files = [Path(folder, str(number)) for number in range(max(1, round(self.count * bench.scale)))]
            for file in files:
                file.write_bytes(random.randbytes(self.size))
            command = [sys.executable, RIVALS / self.script] if self.script else [PROGRAM, "store", "put", "--url"]
            printed, figures = _run(len(files), *command, Path(folder, "store"), *files)
            expected = [f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}" for file in files]
        require([line.split()[0] for line in printed.splitlines()] == expected, "wrong hashes")
        return figures
