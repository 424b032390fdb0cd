"""The client on real Kafka, with the test in the worker's place, so that replies can misbehave."""

import threading
import time

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kafka import KafkaConsumer, KafkaProducer
from kafka.admin import NewPartitions
from kafka.future import Future

from inferstream import client as api
from inferstream.client import Client, Result, over_kafka
from inferstream.client.replies import Pieces
from inferstream.client.transport import Window
from inferstream.errors import SetupError
from inferstream.local.process import free_port
from inferstream.schemas.outputs import GeneratedText


@pytest.fixture(scope="module")
def stage(deploy_for_module):
    return deploy_for_module(models={"llm": {"task": "text_generation"}})


@pytest.fixture
def client(stage):
    with Client(stage.config) as client:
        yield client


def request_of(stage, id):
    while not (found := [record for record in stage.read(stage.requests) if record.body.get("id") == id]):
        time.sleep(0.01)
    return found[0]


def answer(stage, request, text, sequence=None, producer=None):
    reply = {"id": request["id"], "status": "ok", "model": "llm", "version": "1", "output": {"text": text}}
    reply |= {} if sequence is None else {"status": "partial", "sequence": sequence}
    partition = int.from_bytes(request.header("kafka_replyPartition"))
    headers = [header for header in request.headers if header[0] != "kafka_replyPartition"]
    (producer or stage.producer).send(stage.replies_topic, msgpack.packb(reply), None, headers, partition).get()


def test_repeats_strangers_and_aborted_replies_are_skipped(stage, client):
    first, second = client.submit("llm", "a", id="first"), client.submit("llm", "b", id="second")
    requests = request_of(stage, "first"), request_of(stage, "second")
    stage.producer.send(stage.replies_topic, b"\xff no reply", headers=[("kafka_correlationId", b"another's")])
    stage.producer.send(stage.replies_topic, None, b"tombstone")
    with KafkaProducer(bootstrap_servers=stage.bootstrap_servers, transactional_id=stage.name) as producer:
        producer.init_transactions()
        producer.begin_transaction()
        answer(stage, requests[0], "aborted", producer=producer)
        producer.abort_transaction()
    for request, text in zip([requests[0], *requests], ["one", "repeat", "two"], strict=True):
        answer(stage, request, text)
    assert [first.result().output.text, second.result().output.text] == ["one", "two"]


def test_a_reply_that_comes_at_once_is_not_missed(stage, client, monkeypatch):
    """The reply is in the log before the client's first fetch, and before `send` returns."""
    send, poll, replied = KafkaProducer.send, KafkaConsumer.poll, threading.Event()

    def send_and_answer(producer, topic, *record, **options):
        sent = send(producer, topic, *record, **options)
        if topic == stage.requests:
            answer(stage, request_of(stage, "at once"), "here")
            replied.set()
        return sent

    monkeypatch.setattr(KafkaProducer, "send", send_and_answer)
    monkeypatch.setattr(
        KafkaConsumer,
        "poll",
        lambda *a: (threading.current_thread() is threading.main_thread() or replied.wait()) and poll(*a),
    )
    assert client.infer("llm", "a", id="at once").output.text == "here"


def test_a_timeout_is_the_deadline_and_says_what_to_check(stage, client):
    before = time.time()
    with pytest.raises(api.DeadlineExceeded, match="is a worker running"):
        client.infer("llm", "a", id="hasty", timeout=0.1)
    assert before + 0.099 <= request_of(stage, "hasty")["deadline_ms"] / 1000 <= time.time() + 0.001


def test_a_stream_that_starts_again_repeats_nothing(stage, client):
    def generate():
        request = request_of(stage, "again")
        for sequence, text in [(0, "a"), (1, "b"), (1, "b"), (0, "a"), (1, "bc"), (None, "abcd"), (0, "late")]:
            answer(stage, request, text, sequence)

    (generator := threading.Thread(target=generate)).start()
    assert list(client.stream("llm", "a", id="again")) == ["a", "b", "c", "d"]
    generator.join()


def test_closing_fails_the_calls_that_wait(client):
    waiting = client.submit("llm", "a", timeout=None)
    client.close()
    assert isinstance(waiting.exception(), api.TransportError)
    with pytest.raises(RuntimeError, match="closed"):
        client.infer("llm", "a")


def test_a_request_that_the_broker_refuses_fails_alone(stage):
    topic = stage.create_topic(
        f"{stage.name}.compact", config={"cleanup.policy": "compact", "max.message.bytes": "2000"}
    )
    with Client(stage.config, requests=topic) as client:
        with pytest.raises(api.TooLarge):
            client.infer("llm", "a" * 2000)
        with pytest.raises(api.TransportError, match="did not take"):  # It has no key.
            client.infer("llm", "a")
        client.publish("llm", "a")
        with pytest.raises(api.TransportError, match="did not take"):
            client.flush()
        for size in range(1500, 1720, 5):
            client.publish("llm", "a" * size, key="k")
    assert len(stage.read(topic)) == 44


def test_what_kafka_has_not_taken_is_bounded(stage, client, monkeypatch):
    held = []
    monkeypatch.setattr(KafkaProducer, "send", lambda *_: held.append(Future()) or held[-1])
    futures = [client.submit("llm", "a" * 1_000_000, timeout=0.01) for _ in range(36)]
    assert len(held) == 33
    assert "still unsent" in str(futures[-1].exception())
    held[0].success(None)
    client.submit("llm", "a" * 1_000_000)
    assert len(held) == 34


def test_partitions_may_be_added(stage, client):
    waiting = client.submit("llm", "a", id="before")
    stage.admin.create_partitions({stage.replies_topic: NewPartitions(4)})
    answer(stage, request_of(stage, "before"), "still here")
    assert waiting.result().output.text == "still here"


def test_a_mistake_in_the_set_up_is_named(stage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match="bootstrap_servers="):
        Client()
    with pytest.raises(TypeError, match="bootstrap_server'"):
        Client(bootstrap_server="")
    with Client(stage.config, requests="no.such.topic") as client, pytest.raises(SetupError, match=r"no\.such\.topic"):
        client.connect()
    monkeypatch.setitem(over_kafka._CONNECTING, "bootstrap_timeout_ms", 100)
    with (
        Client(bootstrap_servers=f"127.0.0.1:{free_port()}") as client,
        pytest.raises(SetupError, match="does not answer"),
    ):
        client.infer("llm", "a")


runs = st.lists(st.lists(st.text("ab", min_size=1, max_size=2), max_size=5), min_size=1, max_size=3)


@given(runs, st.randoms())
def test_pieces_add_up_to_the_final_text_or_say_that_it_changed(runs, random):
    pieces, shown, final = Pieces(), "", "".join(runs[-1])
    for run in runs:
        for sequence, text in enumerate(run):
            for _ in range(random.choice([0, 1, 1, 1, 2])):
                shown += pieces.take(Result("", "", "", GeneratedText(text), None, sequence))
    result = Result("", "", "", GeneratedText(final))
    assert len(runs) > 1 or final.startswith(shown)
    if final.startswith(shown):
        assert shown + pieces.take(result) == final
    else:
        with pytest.raises(api.TextChanged) as raised:
            pieces.take(result)
        assert raised.value.result is result


@pytest.mark.parametrize("seconds_each", [0.0001, 0.1, 3])
def test_the_window_keeps_a_queue_within_the_timeout(seconds_each):
    window, queue, now = Window(30, None), [], 0
    for _ in range(20_000):
        queue += [now] * (window.size - len(queue))
        now += seconds_each
        waited = now - queue.pop(0)
        assert waited < 30
        window.note(waited, 100)
    assert window.size * seconds_each > 0.4
    window.note(0, 2**24)
    assert window.size <= 4
