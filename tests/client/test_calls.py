"""Calls to a real worker, over Kafka and over HTTP."""

import asyncio
import hashlib
import io
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count, islice
from typing import get_args

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from inferstream import client as api
from inferstream.client import AsyncClient, Client, Item, Ref
from inferstream.config.loading import load_config
from inferstream.errors import SetupError
from inferstream.local.process import free_port
from inferstream.schemas import outputs
from inferstream.schemas.messages import Code
from inferstream.schemas.tasks import TASKS
from tests.client.conftest import ROLES

BOX = outputs.BoundingBox(10, 15, 20, 10)
SIZE = outputs.ImageSize(40, 30)


def y(result):
    return result.output["y"].tolist()


@pytest.mark.parametrize(
    "input",
    [
        np.float32([1, 2]),
        np.array([1.0, 2.0]),
        np.array([1, 2]),
        np.array([1, 2], ">f4"),
        np.float32([1, 0, 2])[::2],
        [1, 2],
        {"x": np.float32([1, 2])},
        {"x": {"datatype": "FP32", "shape": [2], "data": [1, 2]}},
    ],
)
def test_any_form_of_tensor_gives_an_array(client, input):
    result = client.infer("double", input, id=7, meta={"a": [1]})
    assert (result.id, result.model, result.version, result.meta, y(result)) == (7, "double", "1", {"a": [1]}, [2, 4])
    assert result.output["y"].dtype == np.float32
    assert result.output["y"].flags.writeable


def test_rows_and_npy_files(client, tmp_path):
    rows = np.arange(1000.0, 4000).reshape(3, 1000).T
    np.save(tmp_path / "rows.npy", rows)
    for input in rows, tmp_path / "rows.npy", {"x": tmp_path / "rows.npy"}, list(rows):
        assert y(client.infer("double", input)) == (rows * 2).tolist()


def test_any_form_of_picture(client, picture):
    with Image.open(picture) as image:
        for input in picture, picture.read_bytes(), image, np.asarray(image), {"image": picture}:
            found = client.infer("detection", input).output
            assert found == outputs.Detections([outputs.DetectedObject("dog", 0.5, BOX)], SIZE)


def test_a_text_is_never_opened_as_a_file(client, picture):
    with pytest.raises(api.InvalidInput, match=r"pathlib\.Path"):
        client.infer("detection", str(picture))


@pytest.mark.parametrize("task", ["classification", "embedding"])
def test_a_text_points_to_an_image_for_a_table_with_image_settings(service, picture, task):
    config = load_config(service.config)
    config.models[task] = replace(config.models[task], image="microsoft/resnet-50")
    with Client(config) as client:
        assert str(client.infer(task, str(client.put(picture))).output) == str(client.infer(task, picture).output)
        with pytest.raises(api.InvalidInput, match=r"pathlib\.Path"):
            client.infer(task, str(picture))


@pytest.mark.parametrize("one", ["a text", b"a file", {"x": [1]}])
def test_map_refuses_one_input(service, over_kafka, one):
    async def first():
        async with AsyncClient(service.config) as client:
            return await anext(client.map("double", one))

    for call in lambda: next(over_kafka.map("double", one)), lambda: asyncio.run(first()):
        with pytest.raises(TypeError, match="use `infer`"):
            call()


def test_a_key_or_header_of_another_type_is_named(over_kafka):
    with pytest.raises(TypeError, match="a key is text or bytes, not int"):
        next(over_kafka.map("double", [Item([1], key=0)]))
    with pytest.raises(TypeError, match="a header is text or bytes, not int"):
        over_kafka.infer("double", [1], headers={"tries": 3})


def test_outputs_are_typed_even_without_a_configuration(service, over_kafka, picture):
    with Client(**service.plain) as plain:
        for task in ROLES.keys() - {"embedding"}:
            output = plain.infer(task, picture).output
            assert type(output) is TASKS[task].output
            assert output == over_kafka.infer(task, picture).output
        assert plain.infer("embedding", picture).output.embedding.tolist() == [3, 4]
        assert plain.infer("text_generation", "hi", task="text_generation").output.text == "hi"
        (image,) = plain.infer("text_to_image", {"prompt": "a lighthouse"}).output.images
        assert Image.open(io.BytesIO(image)).size == (24, 16)
        assert y(plain.infer("double", [1])) == [2]


@pytest.mark.parametrize(
    ("model", "input", "options", "kind", "words"),
    [
        ("duoble", [1], {}, api.UnknownModel, "'double'"),
        ("double", {"z": [1]}, {}, api.InvalidInput, "'x'"),
        ("double", [1], {"params": {"k": 1}}, api.InvalidInput, "'k'"),
        ("double", [1], {"version": 9}, api.UnknownModel, "9"),
        ("double", [666], {}, api.InferenceFailed, "cursed"),
        ("double", {"x": Ref("sha256:" + "0" * 64)}, {}, api.NotFound, "0000"),
        ("double", object(), {}, api.InvalidInput, "object"),
        ("detection", io.BytesIO(), {}, api.InvalidInput, "an open file"),
        ("double", [1], {"version": 1.5}, api.MalformedRequest, "version"),
    ],
)
def test_a_failure_is_a_typed_error(client, model, input, options, kind, words):
    with pytest.raises(kind, match=words) as raised:
        client.infer(model, input, id="mine", meta=5, **options)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.id, copy.meta, copy.retryable) == (kind, "mine", 5, kind is api.NotFound)


def test_every_code_has_its_error():
    assert set(get_args(Code)) <= api.InferenceError.BY_CODE.keys()


def test_a_timeout_fails_its_call_alone(client):
    late = client.submit("double", [777], timeout=0.05)
    assert isinstance(late.exception(), api.DeadlineExceeded)
    assert isinstance(late.exception(), TimeoutError)
    assert y(client.infer("double", [1], timeout=None)) == [2]


def test_concurrent_callers_with_the_same_id_get_their_own_replies(service, client):
    with Client(service.config) as other, ThreadPoolExecutor(20) as threads:
        results = threads.map(lambda n: (client, other)[n % 2].infer("double", [n], id="same"), range(200))
        assert list(map(y, results)) == [[2 * n] for n in range(200)]


def test_map_keeps_order_and_reads_only_so_far_ahead(client):
    numbers = count(1000)
    results = client.map("double", ([n] for n in numbers), window=50)
    assert list(map(y, islice(results, 300))) == [[2 * n] for n in range(1000, 1300)]
    assert next(numbers) <= 1350


def test_map_raises_or_yields_a_failure_in_its_place(client, tmp_path):
    inputs = [Item([1], id="a"), tmp_path / "missing.npy", Item({"z": [1]}, id="c"), Item([4], meta="d")]
    first, missing, wrong, last = client.map("double", inputs, return_errors=True)
    assert (first.id, wrong.id, wrong.code, last.meta, y(last)) == ("a", "c", "invalid_input", "d", [8])
    with pytest.raises(api.InvalidInput, match=r"missing\.npy"):
        list(client.map("double", inputs))
    assert missing.code == "invalid_input"


def test_stream(over_kafka, over_http):
    assert list(over_kafka.stream("text_generation", "déjà")) == list("déjà")
    assert list(over_http.stream("text_generation", "déjà")) == ["déjà"]


def test_what_is_too_large_for_kafka_goes_through_the_store_both_ways(service, over_kafka):
    large = np.arange(1000, 401_000, dtype=np.float32)
    np.testing.assert_array_equal(over_kafka.infer("double", large).output["y"], 2 * large)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(700, 700, 3), dtype=np.uint8)).save(
        noise := io.BytesIO(), "PNG"
    )
    assert over_kafka.infer("detection", noise.getvalue()).output.image == outputs.ImageSize(700, 700)
    with Client(**service.plain) as plain:
        with pytest.raises(api.TooLarge, match="store"):
            plain.infer("double", large)
        assert plain.infer("double", over_kafka.put(large)).output["y"].keys() == {"ref"}


def test_by_hash(client, picture):
    ref = client.put(picture)
    assert ref == "sha256:" + hashlib.sha256(picture.read_bytes()).hexdigest()
    assert client.verify_input(ref) == picture.stat().st_size
    assert client.infer("detection", ref).output.image == SIZE
    assert y(client.infer("sha256:" + "ab" * 32, client.put(np.float32([4])))) == [8]
    with pytest.raises(api.NotFound):
        client.verify_input("sha256:" + "0" * 64)
    with pytest.raises(api.MalformedRequest):
        client.verify_input("not a hash")


def test_verify_model(over_http):
    assert over_http.verify_model("pinned") == api.ModelInfo("pinned", "1", "tensor", "sha256:" + "ab" * 32, False)
    with pytest.raises(api.UnknownModel):
        over_http.verify_model("sha256:" + "cd" * 32)


def test_http_says_why_it_cannot_call(service):
    cases = {
        "token=": {"url": service.url, "token": "wrong"},
        "leave /elsewhere out of the URL, or set `infer = true`": {
            "url": service.url + "/elsewhere",
            "token": service.token,
        },
        "cannot reach": {"url": f"http://127.0.0.1:{free_port()}"},
    }
    for words, settings in cases.items():
        with Client(**settings) as client, pytest.raises(api.TransportError, match=words):
            client.infer("double", [1])
    for url in "127.0.0.1:6066", "http://", "http://127.0.0.1:port":
        with pytest.raises(SetupError, match="as in http://"):
            Client(url=url)


def test_http_outlasts_a_dropped_connection_and_a_busy_proxy():
    statuses = [None, 503, 429, 200]

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if status := statuses.pop(0) if statuses else 503:
                self.send_response_only(status)
                self.send_header("Content-Type", "application/json" if status == 200 else "text/html")
                self.end_headers()
                self.wfile.write(b'{"status": "ok", "output": 7}' if status == 200 else b"<h1>Busy</h1>")

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy, Client(url=f"http://127.0.0.1:{proxy.server_port}") as client:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        assert client.infer("m", [1]).output == 7
        with pytest.raises(api.DeadlineExceeded):
            client.infer("m", [1], timeout=0.1)
        with pytest.raises(api.TransportError, match="busy"):
            client.put(b"content")
        proxy.shutdown()


def test_closing_fails_what_waits_for_http():
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as threads:
        with Client(url=f"http://127.0.0.1:{silent.getsockname()[1]}") as client:
            waiting = [client.submit("m", [1]), threads.submit(client.verify_model, "m")]
            connections = [silent.accept()[0] for _ in waiting]
        assert [type(future.exception()) for future in waiting] == [api.TransportError] * 2
        for connection in connections:
            connection.close()


def test_a_reply_topic_of_ones_own(service):
    with Client(service.config, reply_to=service.create_topic(f"{service.name}.out.mine", 3)) as client:
        assert [y(client.infer("double", [n])) for n in (1, 2)] == [[2], [4]]
    assert len(service.read(f"{service.name}.out.mine")) == 2
    with Client(service.config, reply_to=service.create_topic(f"{service.name}.barred")) as client:
        for _ in range(2):
            with pytest.raises(api.ReplyTopicRefused, match="allowed_replies"):
                client.infer("double", [1])
    with Client(service.config, reply_to=f"{service.name}.out.no") as client, pytest.raises(SetupError, match="exist"):
        client.infer("double", [1])


def test_publish(service):
    topic = service.create_topic(f"{service.name}.out.published")
    with Client(service.config) as client:
        client.publish("double", [3], reply_to=topic, id="p", key="k", headers={"h": "v"})
        with pytest.raises(api.InvalidInput):
            client.publish("double", object())
    (reply,) = service.read(topic, 1)
    assert (reply.key, reply.headers, y(api.read_reply(reply.raw))) == (b"k", [("h", b"v")], [6])


@pytest.mark.parametrize("over", ["kafka", "http"])
def test_asyncio(service, picture, over):
    async def conversation(results):
        """Each input waits for the result of the one before."""
        for n in range(3):
            yield [n]
            await results.get()

    async def main():
        async with AsyncClient(service.config, **({"url": service.url} if over == "http" else {})) as client:
            results = await asyncio.gather(*(client.infer("double", [n]) for n in range(50)))
            assert list(map(y, results)) == [[2 * n] for n in range(50)]
            assert [y(r) async for r in client.map("double", ([n] for n in range(200)))] == [
                [2 * n] for n in range(200)
            ]
            seen, answers = asyncio.Queue(), []
            async for result in client.map("double", conversation(seen)):
                answers += y(result)
                seen.put_nowait(result)
            assert answers == [0, 2, 4]
            assert "".join([piece async for piece in client.stream("text_generation", "abc")]) == "abc"
            assert (await client.infer("detection", await client.put(picture))).output.image == SIZE
            assert (await (await client.submit("ocr", picture))).output.objects[0].text == "dog"
            with pytest.raises(api.UnknownModel):
                await client.infer("nothing", [1])
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.infer("double", [777]), 0.01)
            assert y(await client.infer("double", [5])) == [10]

    asyncio.run(main())


def test_a_caller_loads_nothing_of_the_workers_and_flushes_at_exit(service):
    topic = service.create_topic(f"{service.name}.out.last")
    program = f"""
import sys, inferstream
assert "numpy" not in sys.modules
client = inferstream.Client({str(service.config)!r})
client.infer("double", [1])
client.publish("double", [1], reply_to={topic!r})
print(*sys.modules)
"""
    loaded = {
        name.split(".")[0] for name in subprocess.check_output([sys.executable, "-c", program], text=True).split()
    }
    assert service.read(topic, 1)[0]["status"] == "ok"
    assert "kafka" in loaded
    assert not loaded & {"faust", "mode", "grpc", "tritonclient", "cv2", "PIL", "confluent_kafka", "aiohttp", "fsspec"}


def test_slips_in_a_call_are_named():
    with pytest.raises(SetupError, match="bootstrap_servers="):
        Client("127.0.0.1:9092")
    with Client(url=f"http://127.0.0.1:{free_port()}") as client:
        with pytest.raises(TypeError, match=r"'top_k'.*params="):
            client.infer("m", [1], top_k=2)
        with pytest.raises(TypeError, match="number of seconds"):
            client.infer("m", [1], timeout="5s")
