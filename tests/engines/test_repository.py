"""Versions, manifests, and what a later build may do to an earlier one."""

import hashlib
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

from inferstream import engines
from inferstream.codecs import check_config
from inferstream.config.loading import load_config
from tests.engines.kit import build, config_of, linear, refusal, run, save, sequence, snapshot

CPU = "--cpu", "--max-batch", 8


def served(folder):
    return list(config_of(folder).version_policy.specific.versions)


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize(("target", "file"), [("--cpu", "model.onnx"), ("--rtx", "model.plan")])
def test_the_table_and_manifest_pin_the_served_file(model, repository, target, file):
    table = build(model, repository, target, "--max-batch", 8)
    manifest = json.loads((repository / "m/1/manifest.json").read_text())
    assert table == {"version": 1, "sha256": digest(repository / "m/1" / file)}
    assert (manifest["sha256"], manifest["origin"]["source_sha256"]) == (table["sha256"], digest(model))
    assert manifest["origin"]["recipe"] == {"max_batch": 8}
    assert config_of(repository / "m").parameters["inferstream.sha256.1"].string_value == table["sha256"]


def test_only_a_change_to_the_model_or_recipe_makes_a_version(model, repository):
    first, before = build(model, repository, *CPU), snapshot(repository)
    assert build(model, repository, *CPU) == first
    assert snapshot(repository) == before
    assert build(model, repository, *CPU, "--instances", 3) == first
    assert config_of(repository / "m").instance_group[0].count == 3
    assert build(linear(model, 3), repository, *CPU)["version"] == 2
    assert build(model, repository, *CPU, "--fp16")["version"] == 3
    assert served(repository / "m") == [1, 2, 3], "version 1 may still be pinned"
    assert build(model, repository, *CPU, "--fp16", "--keep", 2)["version"] == 3
    assert served(repository / "m") == [2, 3]
    assert sorted(config_of(repository / "m").parameters) == ["inferstream.sha256.2", "inferstream.sha256.3"]


def test_a_served_number_is_not_given_to_other_weights(model, repository):
    build(model, repository, *CPU)
    shutil.rmtree(repository / "m/1")
    assert build(linear(model, 3), repository, *CPU)["version"] == 2


def test_builds_at_the_same_time_each_get_a_version(tmp_path, repository):
    def one(factor):
        source = linear(tmp_path / f"{factor}.onnx", factor)
        return engines.build(source, repository, engines.Recipe(max_batch=8), target="cpu", name="m").version

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(one, range(4))) == served(repository / "m") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "arguments", "reason"),
    [
        ({"width": 5}, CPU, "x FP32[-1, 4] would become x FP32[-1, 5]"),
        ({}, ["--cpu", "--max-batch", 4], "batch limit would go from 8 to 4"),
        ({}, ["--rtx", "--max-batch", 8], "from python to tensorrt"),
        ({"metadata": {"names": "['b', 'a']"}}, CPU, "labels would change"),
    ],
)
def test_a_build_that_would_break_a_served_version_must_be_told_to(model, repository, change, arguments, reason):
    labelled = {"metadata": {"names": "['a', 'b']"}}
    build(linear(model, **labelled), repository, *CPU)
    assert reason in refusal(linear(model, **labelled | change), repository, *arguments)
    assert build(model, repository, *arguments, "--keep", 1)["version"] == 2
    assert served(repository / "m") == [2]
    assert run("models", "verify", repository).exit_code == 0


def test_wider_limits_reach_the_shared_configuration_only_when_all_versions_have_them(model, repository):
    def limits():
        config = config_of(repository / "m")
        return config.max_batch_size, json.loads(config.parameters["inferstream.bounds"].string_value)[0]["x"]["max"]

    assert "bounds" not in build(sequence(model), repository, *CPU, "--shape", "x=2:16")
    assert "range of x would go from 2:16 to 4:32" in refusal(model, repository, *CPU, "--shape", "x=4:32")
    wider = "--cpu", "--max-batch", 16, "--shape", "x=1:32"
    assert build(model, repository, *wider)["bounds"] == [dict.fromkeys(["x", "mask"], {"min": [1], "max": [32]})]  # noqa: RUF024
    assert limits() == (8, [16])
    assert "bounds" not in build(model, repository, *wider, "--keep", 1)
    assert limits() == (16, [32])


def test_what_was_put_there_by_hand_is_kept(model, repository):
    build(model, repository, *CPU)
    with (repository / "m/config.pbtxt").open("a") as config:
        config.write("response_cache { enable: true }")
    build(linear(model, 3), repository, *CPU)
    assert config_of(repository / "m").response_cache.enable
    (repository / "own/7").mkdir(parents=True)
    assert "version 7 of own: it has no readable manifest" in refusal(model, repository, *CPU, "--name", "own")


@pytest.mark.parametrize("is_first", [True, False])
def test_a_failure_while_publishing_leaves_no_trace(model, repository, monkeypatch, is_first):
    def full(*_):
        raise OSError(28, "No space left on device")

    repository.mkdir()
    if not is_first:
        build(model, repository, *CPU)
    monkeypatch.setattr(Path, "replace", full)
    assert "No space left" in refusal(linear(model, 3), repository, *CPU)


@pytest.mark.parametrize(
    ("file", "edit", "problem"),
    [
        ("1/model.onnx", lambda path: path.write_bytes(b"other"), "model.onnx has changed"),
        ("1/model.py", Path.unlink, "model.py is missing"),
        ("1/manifest.json", lambda path: path.write_text("{"), "manifest.json is damaged"),
        ("1", shutil.rmtree, "its folder is missing"),
        ("config.pbtxt", lambda path: path.write_text(path.read_text().replace(": 8", ": 9")), "does not fit"),
        ("config.pbtxt", lambda path: path.write_text(path.read_text().replace('value: "', 'value: "0')), "not fit"),
    ],
)
def test_verify_names_what_differs(model, repository, file, edit, problem):
    sha256 = build(model, repository, *CPU)["sha256"]
    clean = run("models", "verify", repository, "--json")
    assert clean.exit_code == 0
    assert json.loads(clean.stdout) == [{"model": "m", "version": 1, "state": "ok", "sha256": sha256, "problems": []}]
    edit(repository / "m" / file)
    damaged = run("models", "verify", repository)
    assert damaged.exit_code == 1
    assert problem in damaged.stdout


def test_verify_does_not_pass_a_folder_with_nothing_to_check(tmp_path):
    assert "has a manifest" in run("models", "verify", tmp_path).stderr
    assert "cannot read" in run("models", "verify", tmp_path / "absent").stderr


@pytest.mark.parametrize("exporter", ["Ultralytics YOLO11n model", "another"])
def test_labels_are_carried_into_a_table_that_the_worker_accepts(tmp_path, repository, exporter):
    names = ["person", 'a "dog"', "café 🐈"]
    metadata = {"names": str(dict(reversed(list(enumerate(names))))), "description": exporter, "task": "detect"}
    result = run("engine", "build", linear(tmp_path / "v1.2.onnx", metadata=metadata), "--repository", repository, *CPU)
    (tmp_path / "inferstream.toml").write_text(result.stdout)
    table = load_config(tmp_path / "inferstream.toml").models["v1.2"]
    check_config(table)
    assert (table.task, table.labels) == (("tensor", None) if exporter == "another" else ("detection", names))
    assert (repository / "v1.2/1/labels.txt").read_text().splitlines() == names


@pytest.mark.parametrize(
    ("metadata", "task", "keypoint_values"),
    [
        ({"task": "pose", "kpt_shape": "[12, 2]"}, "keypoint", 2),
        ({"task": "pose", "kpt_shape": "(12, 2)"}, "keypoint", 2),
        ({"task": "pose", "kpt_shape": "[2, 3]"}, "keypoint", None),
        ({"task": "obb"}, None, None),
        ({"task": "detect", "head": "RTDETRDecoder"}, None, None),
        ({"task": "detect", "description": "Ultralytics YOLOv8n-rtdetr model"}, None, None),
    ],
)
def test_the_table_follows_the_head_of_an_ultralytics_export(model, repository, metadata, task, keypoint_values):
    table = build(linear(model, metadata={"description": "Ultralytics YOLO11n model"} | metadata), repository, *CPU)
    assert (table.get("task"), table.get("keypoint_values")) == (task, keypoint_values)


@pytest.mark.parametrize("limit", [0, 2**30])
@pytest.mark.parametrize("target", ["--cpu", "--rtx"])
def test_external_weights_are_part_of_the_model(model, repository, monkeypatch, target, limit):
    def externalise(factor):
        (model.parent / "weights").unlink(missing_ok=True)
        onnx.save(onnx.load(linear(model, factor, 32)), model, save_as_external_data=True, location="weights")

    monkeypatch.setattr("inferstream.engines.graph._SINGLE_FILE_BYTES", limit)
    arguments = target, "--max-batch", 8, "--fp16"
    externalise(2)
    first = build(model, repository, *arguments)
    externalise(3)
    assert build(model, repository, *arguments)["sha256"] != first["sha256"]
    assert (repository / "m/2/model.onnx.data").exists() == (target == "--cpu" and not limit)
    (model.parent / "weights").write_bytes(b"cut")
    assert "cannot read the external weights" in refusal(model, repository, *arguments)
    (model.parent / "weights").unlink()
    assert "weights, which is missing" in refusal(model, repository, *arguments)


def test_the_cpu_needs_only_onnx(tmp_path, repository):
    model = save(tmp_path / "m.onnx", "(float[1,4] x) => (float[1,4] y) { y = Neg(x) }")
    block = "import sys; sys.modules.update(onnxruntime=None, tensorrt_rtx=None); import inferstream.__main__"
    command = [sys.executable, "-c", block, "engine", "build", model, "--repository", repository, "--cpu"]
    subprocess.run(command, check=True, capture_output=True)
    config = config_of(repository / "m")
    assert (config.max_batch_size, config.input[0].dims) == (0, [1, 4])
    assert "pip install" in subprocess.run([*command, "--fp16"], capture_output=True, text=True).stderr
