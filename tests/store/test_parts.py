"""The pure parts: which URLs are allowed, how an output is split, and how memory is shared."""

import io
import json
import threading

import ml_dtypes
import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferstream.config.store import StoreConfig
from inferstream.config.tables import Config
from inferstream.pipeline.budget import Budget
from inferstream.pipeline.content_budget import ContentBudget
from inferstream.schemas.batch import Content, Requests, Row
from inferstream.schemas.messages import Rejected
from inferstream.schemas.outputs import Embedding, GeneratedImages, GeneratedText
from inferstream.schemas.tensor import write_tensor
from inferstream.store.download import Downloader
from inferstream.store.spill import split
from tests.store.kit import ref

# Checking an address makes no connection.
check = Downloader(Config(store=StoreConfig(image_hosts=["A.test", "*.cdn.test", "b.test:8080", "[::1]:81"]))).check


@pytest.mark.parametrize(
    "url",
    [
        "http://a.test/x",
        "HTTPS://A.Test:443/x",
        "http://u:p@a.test/",
        "https://x.y.cdn.test/",
        "http://b.test:8080",
        "http://[::1]:81/",
    ],
)
def test_listed_hosts(url):
    assert check(url).host


@pytest.mark.parametrize(
    "url",
    [
        "http://a.test:22/",
        "http://b.test/",
        "http://xa.test/",
        "http://x.a.test/",
        "http://a.test.other.test/",
        "http://a.test@other.test/",
        "http://other.test#@a.test/",
        "http://other.test\\.cdn.test/",
        "http://other.test%00.cdn.test/",
        "http://cdn.test/",
        "http://xcdn.test/",
        "http://a.test:port/",
        "http://[::1/",
        "http:///a.test",
        "ftp://a.test/",
    ],
)
def test_other_hosts(url):
    with pytest.raises(Rejected) as caught:
        check(url)
    assert caught.value.failure.code == "invalid_input"


def test_a_signed_url_stays_as_it_is_and_a_typed_one_is_escaped():
    assert check("http://a.test/a%2Fb%7e?sig=x%2F%3D").raw_path_qs == "/a%2Fb%7e?sig=x%2F%3D"
    assert check("http://a.test/my café.jpg").raw_path == "/my%20caf%C3%A9.jpg"


@pytest.mark.parametrize("is_json", [False, True])
@pytest.mark.parametrize("dtype", [np.bool_, np.uint64, np.float16, np.float32, ml_dtypes.bfloat16])
def test_a_large_tensor_becomes_an_npy_file(dtype, is_json):
    large, small = (np.arange(600).reshape(2, 300) % 200).astype(dtype), np.zeros(2, dtype)
    output, files = split({"a": large, "b": write_tensor(large, is_json), "small": small}, is_json)
    assert output["a"] == output["b"] == {"ref": ref(files[0])}
    assert output["small"] is small
    stored = np.load(io.BytesIO(files[0]))
    assert stored.dtype == (np.float32 if dtype is ml_dtypes.bfloat16 else dtype)
    assert np.array_equal(stored, large)


def test_other_outputs_keep_their_form_where_they_can():
    assert split(GeneratedImages([b"a" * 999]), True) == (GeneratedImages([{"ref": ref(b"a" * 999)}]), [b"a" * 999])
    output, [file] = split(Embedding(write_tensor(np.ones(999, np.float32), False), truncated=True), False)
    assert output == Embedding({"ref": ref(file)}, truncated=True)
    output, [file] = split(GeneratedText("a" * 9999), True)
    assert (output, json.loads(file)) == ({"ref": ref(file)}, {"text": "a" * 9999})
    output, [file] = split({"words": np.array([b"a\0"] * 3000, object), "x": np.ones(999)}, False)
    assert (output, msgpack.unpackb(file)["words"]["data"]) == ({"ref": ref(file)}, [b"a\0"] * 3000)


@given(st.lists(st.lists(st.integers(1, 900), min_size=1, max_size=3), max_size=12), st.randoms(use_true_random=True))
def test_fetches_always_end_and_exceed_their_pool_by_one_request_at_most(needs, random):
    """Each request needs some files, is run, and is then acknowledged by its sink."""
    budget = Budget(6400)
    contents, pool = ContentBudget(budget, threading.Condition()), budget.requests.size // 4
    files = {Content(): list(sizes) for sizes in needs}
    unanswered = list(files)

    def step(content):
        if files[content]:
            return contents.take("model", content, files[content][-1]) and files[content].pop()
        requests = Requests.of([Row(model="model", content=content)])
        if content.size:
            contents.drop(requests)
        else:
            contents.end_favour(requests)
            unanswered.remove(content)
        return True

    while unanswered:
        assert any(map(step, random.sample(unanswered, len(unanswered)))), "deadlock"
        assert budget.requests.used == sum(content.size for content in files) <= pool + max(map(sum, needs))
    assert budget.requests.used == 0
