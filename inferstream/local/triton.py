"""NVIDIA's Triton server from its PyPI wheel, which holds the Python backend and runs without a GPU."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import uuid
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

from tritonclient.grpc import InferenceServerClient

from inferstream.errors import SetupError
from inferstream.local import check_machine
from inferstream.local.cache import cached, uv
from inferstream.local.process import HOST, Process, Server, free_port

VERSION = "2.51"
_WHEEL = "nvidia-pytriton==0.7.0 --hash=sha256:21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df"
# Under NumPy 2 this server returns empty outputs and no error. NumPy 1 has wheels up to Python 3.12.
_PACKAGES = ("numpy<2", "onnxruntime")
_PYTHONS = ">=3.10,<3.13"
_FIND_LIBPYTHON = """
import sys, sysconfig
print(sysconfig.get_config_var("LIBDIR"), "libpython%d.%d.so.1.0" % sys.version_info[:2], sep="/", end="")
"""


def install() -> Path:
    """The folder of the unpacked wheel, downloaded on first use. Its dependencies are not needed."""
    check_machine()

    def download(folder: Path) -> None:
        (folder / "requirements.txt").write_text(_WHEEL)
        options = ["--no-deps", "--require-hashes", "--python", sys.executable]
        uv("pip", "install", *options, "--target", folder, "-r", folder / "requirements.txt")
        (folder / "pytriton/tritonserver/bin/tritonserver").chmod(0o755)

    return cached(f"triton-{VERSION}", download)


def install_environment(packages: Sequence[str] = ()) -> Path:
    """The virtual environment that models run in, with NumPy 1, onnxruntime and `packages`."""
    check_machine()
    requirements = sorted({*_PACKAGES, *packages})

    def create(folder: Path) -> None:
        python, libpython = _find_python()
        uv("venv", "--python", python, folder)
        uv("pip", "install", "--python", folder / "bin/python", *requirements)
        (folder / "lib" / libpython.name).symlink_to(libpython)
        # The backend runs models through a program that is built for one version of Python.
        version = libpython.name.removeprefix("libpython").removesuffix(".so.1.0")
        server = install() / "pytriton/tritonserver"
        backend = shutil.copytree(server / "backends/python", folder / "backends/python")
        stub = shutil.copy(server / "python_backend_stubs" / version / "triton_python_backend_stub", backend)
        Path(stub).chmod(0o755)

    digest = hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:12]
    return cached(f"triton-{VERSION}-python-{digest}", create)


def _find_python() -> tuple[str, Path]:
    """An interpreter that Triton can embed, and its shared library."""
    for python in _pythons():
        probe = subprocess.run([python, "-c", _FIND_LIBPYTHON], capture_output=True, text=True, check=False)
        if Path(probe.stdout).is_file():
            return python, Path(probe.stdout)
    raise SetupError(f"Triton needs a Python {_PYTHONS} with a shared libpython; install one and put it on PATH")


def _pythons() -> Iterator[str]:
    if sys.version_info < (3, 13):
        yield str(Path(sys.executable).resolve())
    installed = uv("python", "list", _PYTHONS, "--only-installed", "--output-format=json")
    yield from (python["path"] for python in json.loads(installed.splitlines()[-1]))  # after any warnings
    try:
        folder = cached("python-3.12", lambda into: uv("python", "install", "3.12", "--no-bin", "--install-dir", into))
    except SetupError as error:
        raise SetupError(
            f"Triton needs a Python {_PYTHONS} with a shared libpython, and none could be downloaded; "
            f"install one and put it on PATH. {error}"
        ) from error
    yield from map(str, folder.glob("*/bin/python3.12"))


class Triton(Server):
    """Triton on loopback, gRPC only, with every model of `repository` loaded and model control on.

    A model that fails to load does not stop it. `arguments` are added to its command line, and `packages` to a
    separate environment for its models. Its output goes to `log`, by default a temporary file.
    """

    name = "Triton"

    def __init__(
        self,
        repository: Path,
        *,
        port: int | None = None,
        arguments: Sequence[str] = (),
        packages: Sequence[str] = (),
        log: Path | None = None,
    ) -> None:
        self.repository = repository.resolve()
        self.port = port or free_port()
        self.url = f"{HOST}:{self.port}"
        self.arguments = arguments
        self.packages = packages
        if log is None:
            log = Path(mkdtemp(prefix="inferstream-triton-"), "triton.log")
            weakref.finalize(self, shutil.rmtree, log.parent, ignore_errors=True)
        self.log = log

    def client(self) -> InferenceServerClient:
        """A connection of its own, which neither a proxy nor the failures of an earlier one can affect."""
        options = {"enable_http_proxy": 0, "use_local_subchannel_pool": 1, "max_receive_message_length": -1}
        return InferenceServerClient(self.url, channel_args=[(f"grpc.{name}", n) for name, n in options.items()])

    def models(self) -> tuple[set[str], dict[str, str]]:
        """The names of the loaded models, and of the others with the reason for each."""
        with self.client() as client:
            index = client.get_model_repository_index().models
        loaded = {model.name for model in index if model.state == "READY"}
        reasons = {model.name: model.reason for model in index}
        others = sorted({folder.name for folder in self.repository.glob("[!.]*/")} - loaded)
        return loaded, {name: self._why_not(name, reasons.get(name)) for name in others}

    def _why_not(self, name: str, reason: str | None) -> str:
        files = {file.name for file in (self.repository / name).glob("[0-9]*/*")}
        if not files and name.isdigit():
            return "this looks like a version; the repository is the folder above the model's"
        if not files:
            return "it has no version, such as a folder 1 that holds the model"
        if files & {"model.plan", "model.onnx"} and "model.py" not in files:
            return "this Triton has only the Python backend; write the model with `inferstream engine build --cpu`"
        # The index gives no reason for a model whose configuration is unreadable.
        assert self.process
        logged = re.search(rf"^E.*?\] (.*'{re.escape(name)}'.*)", self.process.output(), re.MULTILINE)
        return (reason or (logged[1] if logged else "it gives no reason")).splitlines()[0]

    def _spawn(self) -> Process:
        wheel, models = install(), install_environment(self.packages)
        regions = f"inferstream-triton-{uuid.uuid4().hex}-"
        command = [
            str(wheel / "pytriton/tritonserver/bin/tritonserver"),
            f"--model-repository={self.repository}",
            f"--backend-directory={models / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={regions}",
            f"--grpc-address={HOST}",
            f"--grpc-port={self.port}",
            "--allow-http=false",
            "--allow-metrics=false",
            "--model-control-mode=explicit",
            "--load-model=*",
            "--exit-on-error=false",
            "--exit-timeout-secs=5",
            *self.arguments,
        ]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | {
            "PATH": f"{models / 'bin'}:{os.environ.get('PATH', os.defpath)}",
            "LD_LIBRARY_PATH": f"{wheel / 'nvidia_pytriton.libs'}:{models / 'lib'}",
            "PYTHONDONTWRITEBYTECODE": "1",  # the repository is the user's
        }
        return Process(self.name, command, self.log, environment=environment, leftovers=f"/dev/shm/{regions}")

    def _ready(self) -> bool:
        # Triton listens only after it has tried every model. Its own "ready" stays false while any is broken.
        return self.process is not None and "Started GRPCInferenceService" in self.process.output()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
