"""Release 0.2.0 runs from git and stores what it can. Today's code takes it over, through public interfaces only."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.harness import load_model, wait_for
from tests.worker.steerable import Steerable, results

RELEASE = "e7d4877"
TODAY = Path(__file__).parents[2]
# Both copies call themselves 0.2.0, so each process checks where its code comes from.
MAIN = """
import os, runpy, inferstream
assert inferstream.__path__ == [os.path.join(os.environ["PYTHONPATH"], "inferstream")], inferstream.__path__
runpy.run_module("inferstream", run_name="__main__")
"""
PROGRAM = ("-P", "-c", MAIN)

MODEL = "upgraded"
WEIGHTS = {1: np.arange(16).reshape(4, 4), 2: np.arange(16).reshape(4, 4).T}
ROWS = np.arange(4000, dtype=np.float32).reshape(-1, 4)
LETTERS = [{"model": "later", "id": number, "input": {"x": [number]}} for number in (100, 101, 102)]


def run(checkout, *arguments):
    command = [sys.executable, *PROGRAM, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True, timeout=120)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout


def start(checkout, service):
    return service.start(program=PROGRAM, environment={"PYTHONPATH": str(checkout)})


def build(checkout, folder, repository, version):
    """Builds the product with `WEIGHTS[version]`, and returns the printed table."""
    graph = "product (float[n,4] x) => (float[n,4] y) { y = MatMul(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(WEIGHTS[version]), "w"))
    onnx.save(model, path := folder / f"{MODEL}.onnx")
    table = run(checkout, "engine", "build", path, "--repository", repository, "--max-batch", 256, "--cpu")
    return tomllib.loads(table.decode())["models"][MODEL]


def product(reply):
    assert reply["status"] == "ok", reply.body
    return np.frombuffer(reply["output"]["y"]["data"], "<f4").reshape(reply["output"]["y"]["shape"])


def settled_replies(service, *models):
    """Their replies, once every request is committed and so no more can come."""
    wait_for(lambda: service.committed() == {0: service.read(service.requests)[-1].offset + 1})
    return [reply for reply in service.replies() if reply.body.get("model") in models]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    git = ["git", "-C", TODAY]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip(f"release 0.2.0 is commit {RELEASE}, which needs git and a clone with its history")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output([*git, "archive", RELEASE, "inferstream"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.fixture(scope="module")
def upgraded(release, deploy_for_module, triton, tmp_path_factory):
    """What the release left, with a worker of today in its place."""
    folder = tmp_path_factory.mktemp("upgrade")
    table = build(release, folder, triton.repository, 1)
    load_model(triton, MODEL)
    slow, quick = Steerable(triton), Steerable(triton)
    service = deploy_for_module(
        models={MODEL: table, slow.name: {}, quick.name: {}},
        store={"url": str(folder / "store")},
        limits={"drain": "100ms"},
    )
    small = service.create_topic(f"{service.name}.out.small", config={"max.message.bytes": "10000"})
    np.save(folder / "rows.npy", ROWS)
    ref = run(release, "store", "put", folder / "rows.npy", "--config", service.config).decode().strip()
    worker = start(release, service)

    service.send({"model": MODEL, "input": {"x": {"ref": ref}}, "reply_to": small})
    spilled = service.read(small, 1)[0]["output"]["y"]["ref"]

    for request, encoding in zip(LETTERS, ["msgpack", "msgpack", "json"], strict=True):
        service.send(request, encoding=encoding, key=b"letter", headers=[("trace", b"t")])
    service.dead_letters(3)
    run(release, "dead-letters", "redrive", "0:0", "--config", service.config)
    service.dead_letters(4)

    slow.set("stall")
    sent = [service.send((quick if n % 2 else slow).request(n), key=b"%d" % n) for n in range(40)]
    assert results(service.replies(24)[4:]) == list(range(1, 40, 2))
    worker.send_signal()
    assert worker.wait_exit() == 0
    [commit] = service.admin.list_group_offsets(service.name)[service.name].values()
    assert commit.offset == sent[0].get().offset
    assert commit.metadata
    slow.clear("stall")

    service.tables["models"]["later"] = {"triton_model": quick.name}
    service.write_config()
    start(TODAY, service)
    return SimpleNamespace(
        service=service,
        command=lambda *arguments: run(TODAY, *arguments, "--config", service.config),
        models=(slow.name, quick.name),
        sha256=table["sha256"],
        ref=ref,
        spilled=spilled,
    )


def test_an_old_backlog_is_answered_once_and_no_old_reply_is_repeated(upgraded):
    assert results(settled_replies(upgraded.service, *upgraded.models)) == list(range(40))


def test_old_dead_letters_are_read_and_only_those_still_waiting_are_redriven(upgraded):
    service, command = upgraded.service, upgraded.command
    letters = [json.loads(line) for line in command("dead-letters", "list", "--json").splitlines()]
    assert [(letter["id"], letter["code"], letter["state"]) for letter in letters] == [
        (100, "unknown_model", "redriven"),
        (101, "unknown_model", "waiting"),
        (102, "unknown_model", "waiting"),
        (100, "unknown_model", "failed_again"),
    ]
    shown = json.loads(command("dead-letters", "show", letters[1]["letter"]))
    assert (shown["request"], shown["key"], shown["headers"]) == (LETTERS[1], "letter", [["trace", "t"]])

    command("dead-letters", "redrive")
    service.ask({"model": MODEL, "input": {"x": ROWS[0].tolist()}})  # The log then ends in no transaction's marker.
    packed, text = [reply for reply in settled_replies(service, "later") if reply["status"] == "ok"]
    assert results([packed]) == [101]
    assert (text["id"], text["output"]["y"]["data"], text.key, text.header("trace")) == (102, [204], b"letter", b"t")


def test_old_content_and_an_old_spilled_output_are_read_and_taken_as_inputs(upgraded):
    content = upgraded.command("store", "get", upgraded.spilled)
    assert upgraded.spilled == f"sha256:{hashlib.sha256(content).hexdigest()}"
    np.testing.assert_array_equal(np.load(io.BytesIO(content)), ROWS @ WEIGHTS[1])
    for ref, rows in [(upgraded.ref, ROWS), (upgraded.spilled, ROWS @ WEIGHTS[1])]:
        reply = upgraded.service.ask({"model": MODEL, "input": {"x": {"ref": ref}}})
        np.testing.assert_allclose(product(reply), rows @ WEIGHTS[1], rtol=1e-6)


def test_an_old_repository_takes_a_new_version_and_keeps_serving_the_old(upgraded, triton, tmp_path):
    def versions(*arguments):
        rows = json.loads(upgraded.command("models", *arguments, "--json"))
        return [(row["version"], row["state"]) for row in rows if row["name"] == MODEL]

    assert versions("list") == [(1, "READY")]
    assert build(TODAY, tmp_path, triton.repository, 2)["version"] == 2
    assert versions("load", MODEL) == [(1, "READY"), (2, "READY")]
    for version, fields in [(1, {"model": f"sha256:{upgraded.sha256}"}), (2, {"model": MODEL, "version": 2})]:
        reply = upgraded.service.ask(fields | {"input": {"x": ROWS.tolist()}})
        np.testing.assert_array_equal(product(reply), ROWS @ WEIGHTS[version])

    alone = shutil.copytree(triton.repository / MODEL, tmp_path / "models" / MODEL).parent
    rows = json.loads(run(TODAY, "models", "verify", alone, "--json"))
    assert [(row["version"], row["state"]) for row in rows] == [(1, "ok"), (2, "ok")]
