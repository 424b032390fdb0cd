"""The local stack, through the commands that people run."""

import ast
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from inferstream.cli import main
from inferstream.config.models import ModelConfig
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.local.cache import cached
from inferstream.local.examples import example
from inferstream.local.process import Process
from tests.codecs.kit import photograph
from tests.docs import ROOT, blocks
from tests.harness import wait_for

DEPLOY = ROOT / "deploy"
ANY_PORTS = ["--kafka-port=0", "--triton-port=0", "--web-port=0"]


class Command:
    """A Python process with a temporary folder of its own, by which all that it starts can be found."""

    def __init__(self, folder, *arguments, **environment):
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=os.environ | environment | {"TMPDIR": str(self.scratch)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def read_until(self, text):
        output = ""
        while text not in output:
            line = self.process.stdout.readline()
            assert line, output
            output += line
        return output

    def survivors(self):
        return [
            process.info["cmdline"]
            for process in psutil.process_iter(["environ", "cmdline"], ad_value={})
            if process.info["environ"].get("TMPDIR") == str(self.scratch)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()


@pytest.mark.timeout(900)  # the first run downloads
def test_the_demo_answers_rightly_and_leaves_nothing(tmp_path):
    meant_for_a_deployment = {"INFERSTREAM_TOPICS__REPLIES": "elsewhere"}
    with Command(tmp_path, "-m", "inferstream", "demo", **meant_for_a_deployment) as demo:
        output, _ = demo.process.communicate()

    assert demo.process.returncode == 0, output
    for file, subject in [("chelsea.png", "cat|tabby"), ("coffee.png", "espresso"), ("camera.png", "tripod")]:
        assert re.search(rf"{file}.*\n.*({subject})", output)
    assert re.search("password +→ Recover access", output)
    assert re.search("money back +→ Request a refund", output)
    assert re.search("unknown_model.*'resnett'", output)
    assert demo.survivors() == []
    assert list(demo.scratch.iterdir()) == []


@pytest.mark.timeout(900)
def test_dev_serves_a_users_repository_until_ctrl_c(tmp_path):
    shutil.copytree(DEPLOY / "models/softmax", tmp_path / "models/softmax")
    shutil.copytree(DEPLOY / "models/softmax", tmp_path / "models/Other-Model")
    shutil.copytree(DEPLOY / "models/softmax", tmp_path / "models/broken")
    (tmp_path / "models/broken/1/model.py").write_text("import a_missing_module")
    (tmp_path / "settings").mkdir()
    (tmp_path / "settings/mine.py").write_text("from inferstream.codecs.tensor import TensorCodec as Mine")
    (tmp_path / "settings/mine.toml").write_text(
        '[kafka]\nbootstrap_servers = "127.0.0.1:1"\n[topics]\nreplies = "answers"\n'
        '[kafka.sasl]\nmechanism = "PLAIN"\nusername = "u"\npassword = { env = "ONLY_IN_PRODUCTION" }\n'
        '[schema_registry]\npassword = { file = "mine.py" }\noptions = { ssl.ca.location = { env = "PATH" } }\n'
        '[models.alias]\ntriton_model = "softmax"\ncodec = "./mine.py:Mine"\n'
    )
    arguments = "--repository", "models", "--config", "settings/mine.toml", *ANY_PORTS
    with Command(tmp_path, "-m", "inferstream", "dev", *arguments) as dev:
        guide = dev.read_until("Ctrl-C")
        assert re.search("cannot load 'broken'.*a_missing_module", guide)
        assert "Other-Model (tensor), alias (own codec)\n" in guide
        assert Path(re.search("Configuration +(.*)", guide)[1]).is_file()

        snippet = guide[guide.index("from pathlib") : guide.index("Ctrl-C")]
        assert subprocess.check_output([sys.executable, "-c", snippet]).startswith(b"{'y': array([1.]")
        send = re.search("echo .*", guide)[0].replace("| inferstream", f"| {sys.executable} -m inferstream")
        assert json.loads(subprocess.check_output(send, shell=True))["output"]["y"]["data"] == [1.0]

        started = psutil.Process(dev.process.pid).children(recursive=True)
        regions = {m.path for child in started for m in child.memory_maps() if m.path.startswith("/dev/shm/")}
        addresses = {c.laddr.ip for child in started for c in child.net_connections() if c.status == "LISTEN"}
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
        os.killpg(dev.process.pid, signal.SIGINT)
        assert dev.process.wait() == 0

    assert dev.survivors() == []
    assert regions
    assert not any(Path(region).exists() for region in regions)
    assert list(dev.scratch.iterdir()) == []


@pytest.mark.timeout(900)
def test_dev_answers_the_readmes_producer_and_takes_a_phones_photograph(tmp_path):
    producer = blocks(ROOT / "README.md", "python")[0]
    photograph("coffee.png").save(small := tmp_path / "small.jpg")
    photograph("coffee.png", (4032, 3024)).save(large := tmp_path / "large.jpg", quality=98)
    assert large.stat().st_size > 2**21

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], text=True, timeout=120)

    with Command(tmp_path, "-m", "inferstream", "dev", *ANY_PORTS) as dev:
        guide = dev.read_until("Ctrl-C")
        producer = producer.replace("127.0.0.1:9092", re.search(r"Kafka +(127\S+)", guide)[1])
        assert ast.literal_eval(python("-c", producer, small))["output"]["category"] == "espresso"
        config = re.search("Configuration +(.*)", guide)[1]
        reply = python("-m", "inferstream", "send", "--config", config, "resnet", large)
        assert json.loads(reply)["output"]["category"] == "espresso"
        dev.process.terminate()
        dev.process.wait()


def test_dev_does_not_guess_the_input_of_a_users_codec():
    own = {"own": ModelConfig(codec="mine:Mine")}
    assert example(Config(models=own), None).python == "your_input"
    assert example(Config(models=own | {"llm": ModelConfig(task="text_generation")}), None).model == "llm"


@pytest.mark.timeout(900)
def test_sigterm_while_starting_leaves_nothing(tmp_path):
    with Command(tmp_path, "-m", "inferstream", "dev", "--repository", DEPLOY / "models", *ANY_PORTS) as dev:
        dev.read_until("Starting Kafka")
        dev.process.terminate()
        output, _ = dev.process.communicate()

    assert "Traceback" not in output
    assert dev.survivors() == []
    assert list(dev.scratch.iterdir()) == []


def test_a_first_run_without_a_network_fails_clearly(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        offline = {"https_proxy": proxy, "no_proxy": "", "UV_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}
        with Command(tmp_path, "-m", "inferstream", "demo", XDG_CACHE_HOME=str(tmp_path), **offline) as demo:
            output, _ = demo.process.communicate()

    assert demo.process.returncode == 1
    assert re.search("^Error: (cannot download|`uv )", output, re.MULTILINE)
    assert "Traceback" not in output


def test_children_and_their_files_do_not_outlive_a_killed_parent(tmp_path):
    parent = (
        "import pathlib, time; from inferstream.local.process import Process;"
        "command = ['sh', '-c', 'sleep 99 & touch region-1; wait'];"
        "child = Process('sh', command, pathlib.Path('log'), leftovers='region-');"
        "time.sleep(99)"
    )
    with Command(tmp_path, "-c", parent) as command:
        wait_for(lambda: (tmp_path / "region-1").exists() and len(command.survivors()) == 4)
        command.process.kill()
    wait_for(lambda: not command.survivors())
    assert not (tmp_path / "region-1").exists()


def test_a_server_that_dies_while_starting_shows_the_end_of_its_own_log(tmp_path):
    (tmp_path / "log").write_text("an earlier run\n")
    server = Process("The server", ["sh", "-c", "echo no disk; exit 3"], tmp_path / "log")
    with pytest.raises(SetupError, match=r"^The server exited with status 3\. Its log ends:\nno disk$"):
        server.wait_until(lambda: False)


def test_an_interrupted_download_is_redone_and_a_finished_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("thing", interrupted)
    cached("thing", lambda folder: (folder / "whole").touch())
    assert [file.name for file in cached("thing", interrupted).glob("[!.]*")] == ["whole"]


def test_a_taken_port_is_named_with_its_option():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(main, ["dev", *ANY_PORTS, f"--triton-port={port}"])
    assert result.exit_code == 1
    assert re.search(f"port {port} is taken.*--triton-port", result.stderr)


@pytest.mark.parametrize("command", ["demo", "dev"])
def test_another_platform_is_pointed_to_docker_compose(command, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    result = CliRunner().invoke(main, [command])
    assert result.exit_code == 1
    assert "docker-compose.cpu.yml" in result.stderr
