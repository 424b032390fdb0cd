"""Requests and models that fail in awkward ways: all are answered, and a good request never fails for good."""

import uuid

import pytest

from inferstream.client import Client, InferenceError
from tests.harness import load_model, unload_model, wait_for
from tests.worker.steerable import SIGNATURE, Steerable, results

LARGE = {"max.message.bytes": str(2**27)}
ALL_VERSIONS = "version_policy { all {} }"
# Fails a batch in which a row begins with 1.
PICKY = (
    {"x": ("UINT8", [-1])},
    {"y": ("UINT8", [1])},
    """
    if (inputs["x"][:, 0] == 1).any():
        raise RuntimeError("bad row")
    return {"y": inputs["x"][:, :1].copy()}
    """,
)
DOUBLES = 'return {"y": inputs["x"] * 2}'


def new_name():
    return f"m{uuid.uuid4().hex[:8]}"


def blob(model, first, size, **fields):
    tensor = {"datatype": "UINT8", "shape": [size], "data": bytes([first]) * size}
    return {"model": model, "input": {"x": tensor}, **fields}


def number(model, value, **fields):
    return {"model": model, "id": value, "input": {"x": [value]}, **fields}


def verdicts(replies):
    return [(r["error"]["code"], r["error"]["retryable"]) if r["status"] == "error" else "ok" for r in replies]


def allow_large(service):
    service.requests = service.create_topic(f"{service.name}.large", 1, LARGE)
    service.tables["topics"]["requests"] = [service.requests]
    service.write_config()
    return service


@pytest.fixture(scope="module")
def picky(triton):
    return load_model(triton, new_name(), *PICKY).name


def test_an_error_that_quotes_its_input_fails_only_that_request_and_tells_no_paths(deploy, triton):
    body = """
    text = inputs["text"][0, 0].decode()
    if text.startswith("unavailable "):
        return pb.TritonError(text.removeprefix("unavailable "), pb.TritonError.UNAVAILABLE)
    if text.startswith("exactly "):
        return pb.TritonError(text.removeprefix("exactly "))
    if text != "good":
        raise ValueError(f"cannot read {text} with {folder}/vocabulary.txt from https://user:secret@example.test/")
    return {"y": inputs["text"]}
    """
    name = load_model(triton, new_name(), {"text": ("BYTES", [1])}, {"y": ("BYTES", [1])}, body, max_batch=1).name
    service = deploy(limits={"outage_grace": "2s"}, models={name: {}})
    service.start()

    def ask(texts):
        return service.ask_all([{"model": name, "input": {"text": [text]}} for text in texts])

    ask(["good"])
    phrases = ["Request timeout expired", "Exceeds maximum queue size", "Request for unknown model", "shared memory"]
    *failed, good = ask([*phrases, *(f"exactly {phrase}" for phrase in phrases), "good"])
    assert ({reply["error"]["code"] for reply in failed}, good["status"]) == ({"inference_failed"}, "ok")
    assert failed[0]["error"]["message"] == "ValueError: cannot read Request timeout expired with ... from ..."
    assert not any(str(triton.repository) in str(letter.headers) for letter in service.dead_letters(8))
    replies = ask([f"unavailable {phrases[0]}", "unavailable for now", "good"])
    assert verdicts(replies) == [("model_unavailable", True)] * 2 + ["ok"]


def test_large_good_and_failing_requests_in_turn_are_all_answered(deploy, picky):
    service = allow_large(deploy(models={picky: {}}))
    service.start()
    replies = service.ask_all([blob(picky, n % 2, 1_200_000) for n in range(20)])
    assert verdicts(replies) == ["ok", ("inference_failed", False)] * 10


def test_a_start_on_more_failing_requests_than_memory_holds_reaches_the_good_ones(deploy, picky, models):
    neighbour = models[0]
    service = deploy(limits={"memory": "32MiB", "outage_grace": "2s"}, models={picky: {}, neighbour.name: {}})
    for first in [1] * 80 + [0] * 5 + [1] * 80:
        service.send(blob(picky, first, 200_000), key=b"k")
    service.send(neighbour.request(1))
    service.start(ready=False)
    found = verdicts(reply for reply in service.replies(166) if reply["model"] == picky)
    assert (found[0][1], found[80:85], found[-1]) == (True, ["ok"] * 5, ("inference_failed", False))


def test_a_model_that_is_sick_from_the_start_fails_nothing_within_the_grace(deploy, models):
    model, _ = models
    service = deploy(models={model.name: {}})
    model.set("sick")
    service.send(model.request(1))
    service.start(ready=False)
    wait_for(lambda: len(model.calls()) > 12 or service.replies())
    model.clear("sick")
    assert results(service.replies(1)) == [1]


def test_a_model_that_fails_calls_at_random_fails_no_request(deploy, triton):
    body = f'if np.random.random() < 0.3:\n    raise RuntimeError("CUDA error")\n{DOUBLES}'
    name = load_model(triton, new_name(), *SIGNATURE, body, max_batch=2).name
    service = deploy(models={name: {}})
    service.start()
    assert results(service.ask_all([number(name, value) for value in range(600)])) == list(range(600))


@pytest.mark.parametrize("trouble", ["raise RuntimeError('broken')", "time.sleep(20)"], ids=["broken", "hung"])
def test_a_bad_version_that_few_requests_name_harms_only_those(deploy, triton, trouble):
    name = load_model(triton, new_name(), *SIGNATURE, DOUBLES, config=ALL_VERSIONS).name
    load_model(triton, name, *SIGNATURE, f"{trouble}\n{DOUBLES}", version=2, config=ALL_VERSIONS)
    service = deploy(limits={"outage_grace": "2s"}, models={name: {"version": 1}})
    service.start()
    for value in range(2000):
        service.send(number(name, value, version=2 if value % 100 == 50 else None), key=b"%d" % (value % 7))
    replies = service.replies(2000)
    assert results([reply for reply in replies if reply["id"] % 100 != 50])
    assert {retryable for _, retryable in verdicts(reply for reply in replies if reply["id"] % 100 == 50)} == {True}


def test_a_version_that_requests_name_may_come_and_go(deploy, triton):
    name = load_model(triton, new_name(), *SIGNATURE, DOUBLES).name
    service = deploy(models={name: {}})
    service.start()
    assert verdicts(service.ask_all([number(name, 1, version=v) for v in (1, "01", 2)])) == [
        *["ok"] * 2,
        ("unknown_model", False),
    ]
    load_model(triton, name, *SIGNATURE, DOUBLES, version=2)
    wait_for(lambda: verdicts([service.ask(number(name, 1, version=1))]) == [("unknown_model", False)])
    assert service.ask(number(name, 1, version=2))["version"] == "2"


def test_a_version_that_a_source_pins_is_waited_for(deploy, triton):
    name = load_model(triton, new_name(), *SIGNATURE, DOUBLES, config=ALL_VERSIONS).name
    service = deploy(limits={"outage_grace": "1s"}, models={name: {}})
    events, scored = (service.create_topic(f"{service.name}.{topic}") for topic in ("events", "scored"))
    source = {"topic": events, "to": scored, "start": "earliest", "model": name, "version": 1, "input": {"x": ["n"]}}
    service.tables["sources"] = {"s": source}
    service.write_config()
    worker = service.start()
    load_model(triton, name, *SIGNATURE, DOUBLES, version=2)
    wait_for(lambda: "no longer has it ready" in worker.get("/readyz")[1])
    service.send({"n": 4}, encoding="json", topic=events)
    wait_for(lambda: "has not loaded version 1" in worker.output())
    assert service.ask(number(name, 1))["version"] == "2"
    load_model(triton, name, *SIGNATURE, DOUBLES, config=ALL_VERSIONS)
    (reply,) = service.read(scored, 1)
    assert (reply["version"], reply["output"]["y"]["data"], service.dead_letters()) == ("1", [8], [])


def test_every_reply_has_the_outputs_of_the_version_that_it_names(deploy, triton):
    name = load_model(triton, new_name(), *SIGNATURE, DOUBLES).name
    service = deploy(models={name: {}})
    service.start()
    for version in 2, 3:
        outputs = {f"y{n}" if n else "y": ("INT32", [1]) for n in range(version)}
        service.ask(number(name, 1))
        load_model(
            triton, name, SIGNATURE[0], outputs, f'return dict.fromkeys({list(outputs)}, inputs["x"])', version=version
        )
        service.ask(number(name, 1))
    assert all(len(reply["output"]) == int(reply["version"]) for reply in service.replies())


def fill(service, model, count=150, **fields):
    """Sends more than a model's share of 32 MiB."""
    for value in range(count):
        service.send({**number(model, value), "meta": bytes(100_000), **fields}, key=b"k")


def test_a_hung_model_holds_up_its_neighbour_only_for_the_grace(deploy, models):
    hung, healthy = models
    service = deploy(limits={"memory": "32MiB", "outage_grace": "2s"}, models={hung.name: {}, healthy.name: {}})
    service.start()
    service.ask(hung.request(1))
    hung.set("stall")
    fill(service, hung.name)
    assert results([service.ask(healthy.request(1))]) == [1]
    hung.clear("stall")
    found = verdicts(service.replies(152))
    assert set(found) == {"ok", ("model_unavailable", True)}
    assert results([service.ask(hung.request(2))]) == [2]
    assert len(service.replies()) == 153


def test_a_store_that_is_down_holds_up_other_models_only_for_the_grace(deploy, models, tmp_path):
    needy, healthy = models
    (store := tmp_path / "store").mkdir()
    (store / "00").symlink_to(store / "00")  # Reading through a loop is an error, but not that of a missing file.
    limits = {"memory": "32MiB", "outage_grace": "2s"}
    service = deploy(limits=limits, store={"url": str(store)}, models={needy.name: {}, healthy.name: {}})
    service.start()
    fill(service, needy.name, input={"x": {"ref": "sha256:" + "0" * 64}})
    assert results([service.ask(healthy.request(1))]) == [1]
    assert set(verdicts(service.replies())) == {"ok", ("model_unavailable", True)}


def test_a_model_that_is_down_is_waited_for_while_it_holds_up_nobody(deploy, triton, models):
    down = Steerable(triton)
    service = deploy(limits={"memory": "32MiB", "outage_grace": "1s"}, models={down.name: {}, models[0].name: {}})
    worker = service.start()
    unload_model(triton, down.name)
    fill(service, down.name)
    wait_for(lambda: "holds up no other" in worker.output())
    load_model(triton, down.name)
    assert (results(service.replies(150)), service.dead_letters()) == (list(range(150)), [])


def test_requests_for_a_server_that_hangs_as_a_whole_all_wait(deploy, models):
    service = deploy(limits={"memory": "32MiB", "outage_grace": "1s"}, models={model.name: {} for model in models})
    service.start()
    service.ask_all([model.request(0) for model in models])
    for model in models:
        model.set("stall")
    fill(service, models[0].name)
    service.send(models[1].request(1))
    wait_for(lambda: len(models[1].calls()) > 1)  # The worker tries whether the neighbour would gain.
    for model in models:
        model.clear("stall")
    assert set(verdicts(service.replies(153))) == {"ok"}


CODEC = """
import numpy as np
from inferstream.codecs import Codec, Sample
from inferstream.schemas.messages import Rejected

SECRET = "hunter22"
OUTPUTS = {
    "text": np.array(["cat"]),
    "objects": np.array(["cat", b"dog"], object),
    "dates": np.array(["2020-01-01"], "datetime64[D]"),
    "nothing": np.array([None], object),
    "class": Codec,
}

class Awkward(Codec):
    def encode(self, input, params, load):
        if input == "encode":
            raise ConnectionError(f"postgres://admin:{SECRET}@db.test/features")
        if input == "exit":
            raise SystemExit(SECRET)
        if input == {"say": "own"}:
            raise Rejected("my_code", "no")
        if input == "invalid":
            raise ValueError("say something else")
        return Sample({"x": np.int32([1])}, input)

    def decode(self, outputs, context):
        if context == "decode":
            raise OSError(f"token {SECRET} has expired")
        return {"value": OUTPUTS[context]}
"""


@pytest.mark.parametrize("encoding", ["msgpack", "json"])
def test_whatever_a_codec_returns_or_raises_fails_one_request_and_leaks_nothing(deploy, models, tmp_path, encoding):
    (tmp_path / "awkward.py").write_text(CODEC)
    name = models[0].name
    service = deploy(web={"infer": True}, models={name: {"codec": f"{tmp_path}/awkward.py:Awkward"}})
    worker = service.start()
    inputs = ["dates", "nothing", "class", "encode", "decode", "exit", "invalid", "text", "objects"]
    replies = service.ask_all([{"model": name, "input": input} for input in inputs], encoding=encoding)
    assert verdicts(replies) == [
        *[("invalid_output", False)] * 3,
        *[("inference_failed", True)] * 3,
        ("invalid_input", False),
        *["ok"] * 2,
    ]
    cat = "cat" if encoding == "json" else b"cat"
    assert replies[-2]["output"]["value"] == {"datatype": "BYTES", "shape": [1], "data": [cat]}
    assert "hunter22" not in str([replies, service.dead_letters(7), worker.output()])
    assert "raised ConnectionError" in worker.output()
    with Client(url=f"http://127.0.0.1:{worker.port}") as client, pytest.raises(InferenceError) as caught:
        client.infer(name, {"say": "own"})
    assert caught.value.code == "my_code"


@pytest.mark.parametrize(
    ("bounds", "complaint"),
    [({"X": {"min": [1], "max": [1]}}, "unknown input 'X'"), ({"x": {"min": [1, 1], "max": [8, 1]}}, "each axis")],
)
def test_bounds_that_could_never_apply_stop_the_start(deploy, models, bounds, complaint):
    worker = deploy(models={models[0].name: {"bounds": [bounds]}}).start(ready=False)
    assert worker.wait_exit() == 1
    assert complaint in worker.output()
