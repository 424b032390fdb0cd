"""`inferstream models` against real Triton."""

import json
import socket

import pytest

from inferstream.codecs.fitting import fitting_codecs
from inferstream.local.process import Process
from inferstream.local.triton import Triton
from inferstream.schemas.signature import Signature, TensorSpec
from tests.engines.kit import run
from tests.harness import write_model

PICTURE = {"pixels": ("FP32", [3, 8, 8])}, {"logits": ("FP32", [10])}, "return {}"


@pytest.fixture(autouse=True)
def no_configuration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """A server without model control, whose only model is broken."""
    repository = tmp_path_factory.mktemp("fixed")
    write_model(repository, "broken", *PICTURE[:2], "class TritonPythonModel: raise OSError('no [weights]')")

    def without_control(name, command, *rest, **options):
        command = [word for word in command if not word.startswith(("--model-control-mode", "--load-model"))]
        return Process(name, command, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("inferstream.local.triton.Process", without_control)
        server = Triton(repository)
        server.start()
    try:
        yield server
    finally:
        server.stop()


@pytest.fixture
def down():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def models(url, *arguments):
    result = run("models", *arguments, "--url", url, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def states(rows):
    return [(row["version"], row["state"]) for row in rows if row["name"] == "managed"]


def test_a_model_from_load_to_unload(triton, tmp_path):
    write_model(triton.repository, "managed", *PICTURE)
    assert states(models(triton.url)) == [(None, "NOT_LOADED")]
    assert "Load it" in run("models", "--url", triton.url, "show", "managed").stdout
    assert states(models(triton.url, "load", "managed")) == [(1, "READY")]

    (tmp_path / "inferstream.toml").write_text(f"""
        triton.url = "{triton.url}"
        models.alias = {{ triton_model = "managed", task = "classification" }}
        models.managed = {{}}
        models.old = {{ triton_model = "managed", version = 7 }}
    """)
    [shown] = models(triton.url, "show", "alias")
    assert (shown["signature"]["max_batch"], shown["signature"]["inputs"][0]["dims"]) == (8, [3, 8, 8])
    assert {"task": "classification", "head": None, "needs": ["image"]} in shown["fits"]
    text = " ".join(run("models", "show", "managed").stdout.split())
    assert "input pixels FP32 [3, 8, 8]" in text
    assert "[models.alias] does not fit: image:" in text
    assert "[models.managed] fits." in text
    assert "version 7 is not loaded" in text

    assert states(models(triton.url, "unload", "managed")) == [(1, "UNAVAILABLE")]
    assert ["managed", "1", "UNAVAILABLE", "unloaded"] in map(str.split, run("models", "list").stdout.splitlines())


def test_a_broken_model_is_listed_with_its_reason_and_its_server_is_live_but_not_ready(fixed):
    assert "no [weights]" in run("models", "list", "--url", fixed.url).stdout
    status = run("models", "status", "--url", fixed.url, "--json")
    [health] = json.loads(status.stdout)
    assert (status.exit_code, health["live"], health["ready"]) == (1, True, False)


def test_a_failed_load_gives_tritons_reason(triton):
    write_model(triton.repository, "shapeless", {"x": ("FP32", [0])}, *PICTURE[1:])
    result = run("models", "load", "shapeless", "--url", triton.url)
    assert result.exit_code == 1
    assert "dimension must be" in result.stderr


@pytest.mark.parametrize("action", ["load", "unload", "show"])
def test_each_failure_has_its_own_message(action, fixed, down):
    assert "is down or unreachable" in run("models", action, "broken", "--url", down).stderr
    missing = run("models", action, "borken", "--url", fixed.url)
    assert missing.exit_code == 1
    assert "no such model" in missing.stderr
    assert "'broken'" in missing.stderr
    if action != "show":
        assert "explicit control is off" in run("models", action, "broken", "--url", fixed.url).stderr


def test_a_server_that_is_down_does_not_hide_the_others(fixed, down, monkeypatch):
    monkeypatch.setenv("INFERSTREAM_TRITON__URL", f"{down},{fixed.url}")
    listed = run("models", "list")
    assert (listed.exit_code, "broken" in listed.stdout, down in listed.stderr) == (1, True, True)
    assert [row["live"] for row in json.loads(run("models", "status", "--json").stdout)] == [False, True]
    assert "cannot read absent.toml" in run("models", "list", "--config", "absent.toml").stderr


def test_an_address_in_url_is_checked_like_one_in_the_file(down, monkeypatch):
    monkeypatch.setenv("INFERSTREAM_TRITON__HEADERS__AUTHORIZATION", "meant for the Triton on this host")
    assert "takes the gRPC port" in run("models", "--url", f"http://{down}").stderr
    assert "unencrypted" in run("models", "--url", f"ipv4:{down}").stderr  # which passes for another host


@pytest.mark.parametrize(
    ("inputs", "output", "fit", "misfit"),
    [
        ([("images", "FP32", (3, 640, 640))], (84, 8400), ("detection", "yolo", ["image"]), "classification"),
        ([("images", "UINT8", (224, 224, 3))], (1000,), ("classification", None, []), "detection"),
        ([("images", "FP32", (3, -1, -1))], (21, -1, -1), ("semantic_segmentation", "logits", ["image"]), "embedding"),
        ([("x", "FP32", (3, 48, -1))], (-1, 97), ("ocr", "ctc", ["image", "labels"]), "classification"),
        ([("input_ids", "INT64", (-1,))], (-1, 384), ("embedding", None, ["tokenizer"]), "detection"),
        ([("x", "FP32", (32,))], (2,), ("tensor", None, []), "classification"),
    ],
)
def test_which_codecs_fit(inputs, output, fit, misfit):
    signature = Signature(tuple(TensorSpec(*spec) for spec in inputs), (TensorSpec("out", "FP32", output),), 8)
    fits = [(found.task, found.head, sorted(found.needs)) for found in fitting_codecs(signature)]
    assert fit in fits
    assert misfit not in [task for task, _, _ in fits]
