"""`limits.memory` holds for failing and lopsided traffic."""

from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferstream.schemas.footprint import VALUE_BYTES, check_parse_size
from inferstream.schemas.limits import Limits
from inferstream.schemas.units import MiB, Size
from tests.harness import load_model
from tests.worker.test_awkward_traffic import LARGE, PICKY, allow_large, blob, verdicts
from tests.worker.test_requests import npy

LIMIT = 128 * MiB
CYCLIC = """
import numpy as np
from inferstream.codecs import Codec, Sample

class Cyclic(Codec):
    def encode(self, input, params, load):
        garbage = [np.ones(1_000_000, np.uint8)]
        garbage.append(garbage)
        return Sample({"x": np.uint8([0])})

    def decode(self, outputs, context):
        return outputs
"""


@pytest.fixture(scope="module")
def service(deploy_for_module, triton, tmp_path_factory):
    load_model(triton, "memory-picky", *PICKY)
    wide = 'return {"y": np.repeat(inputs["x"], 384, 1)}'
    load_model(triton, "memory-wide", {"x": ("FP32", [1])}, {"y": ("FP32", [384])}, wide, max_batch=1024)
    load_model(triton, "memory-open", {"x": ("FP32", [1])}, {"y": ("FP32", [-1])}, wide, max_batch=1024)
    sized = 'return {"y": np.zeros(inputs["n"][0], np.uint8)}'
    load_model(triton, "memory-sized", {"n": ("INT32", [1])}, {"y": ("UINT8", [-1])}, sized, max_batch=0)
    load_model(
        triton, "memory-doubles", {"x": ("FP64", [-1])}, {"y": ("FP64", [1])}, 'return {"y": inputs["x"][:, :1]}'
    )
    (codec := tmp_path_factory.mktemp("codec") / "cyclic.py").write_text(CYCLIC)
    models = {name: {"triton_model": f"memory-{name}"} for name in ("picky", "wide", "open", "sized", "doubles")}
    models["cyclic"] = {"triton_model": "memory-picky", "codec": f"{codec}:Cyclic"}
    service = allow_large(deploy_for_module(limits={"memory": "128MiB"}, models=models))
    service.start()
    service.ask(blob("picky", 0, 1))
    service.idle = size(service, "VmRSS")
    return service


def size(service, name):
    lines = Path(f"/proc/{service.workers[0].pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))


@pytest.fixture(autouse=True)
def _bounded(request):
    if "service" not in request.fixturenames:
        yield
        return
    service = request.getfixturevalue("service")
    Path(f"/proc/{service.workers[0].pid}/clear_refs").write_text("5")  # resets the peak
    yield
    print(f"peak {(size(service, 'VmHWM') - service.idle) / LIMIT:.2f}")
    assert size(service, "VmHWM") - service.idle <= 1.25 * LIMIT


def names_the_limit(reply):
    return reply["error"]["code"] == "too_large" and "`limits.memory`" in reply["error"]["message"]


def test_failing_requests_are_freed(service):
    requests = [blob("picky", int(n % 10 == 5), 500_000) for n in range(500)]
    requests += [blob("picky", 0, 500_000, version=9)] * 400
    assert [verdict == "ok" for verdict in verdicts(service.ask_all(requests))] == [
        n < 500 and n % 10 != 5 for n in range(900)
    ]


def test_a_codecs_own_cycles_are_freed(service):
    assert set(verdicts(service.ask_all([{"model": "cyclic", "input": 0}] * 600))) == {"ok"}


@pytest.mark.parametrize("model", ["wide", "open"])
@pytest.mark.parametrize("encoding", ["json", "msgpack"])
def test_many_rows_with_wide_outputs_are_refused(service, model, encoding):
    requests = [{"model": model, "input": {"x": [[1]] * rows}} for rows in (100_000, 100_000, 14_000, 10_000, 10_000)]
    replies = service.ask_all(requests, encoding=encoding)
    assert verdicts(replies) == [("too_large", False)] * 5
    assert names_the_limit(replies[0])


@pytest.mark.parametrize("model", ["wide", "open"])
def test_a_backlog_of_small_requests_with_large_outputs_is_answered(service, model):
    topic = service.create_topic(f"{service.name}.out.{model}", 1, LARGE)
    for value in range(400):
        service.send({"model": model, "id": value, "input": {"x": [[value]] * 400}, "reply_to": topic}, key=b"k")
    for value, reply in enumerate(service.read(topic, 400)):
        assert reply["output"]["y"]["data"] == np.full((400, 384), value, np.float32).tobytes()


def test_outputs_of_a_size_that_only_the_model_knows(service):
    replies = service.ask_all([{"model": "sized", "input": {"n": [n * MiB]}} for n in [20] * 8 + [60] * 4])
    assert all(reply["error"]["code"] == "too_large" for reply in replies)


@pytest.mark.parametrize("encoding", ["json", "msgpack"])
def test_lists_too_long_to_parse_are_refused(service, encoding):
    requests = [
        {"model": "wide", "input": {"x": [[0]] * 3_000_000}},
        {"model": "wide", "input": {"x": [0.5] * 2_000_000}},
        {"model": "cyclic", "input": [{}] * 4_000_000},
        {"model": "wide", "input": {"x": [0]}, "params": {"outputs": [[]] * 4_000_000}},
    ]
    assert all(map(names_the_limit, service.ask_all(requests, encoding=encoding)))


def test_long_lists_that_fit_take_turns(service):
    requests = [{"model": "doubles", "input": {"x": [n + 0.5] * 900_000}} for n in range(8)]
    replies = service.ask_all(requests, encoding="json")
    assert [reply["output"]["y"]["data"] for reply in replies] == [[n + 0.5] for n in range(8)]


def test_a_file_that_would_grow_eightfold_is_refused(service):
    assert names_the_limit(service.ask({"model": "doubles", "input": {"x": {"npy": npy(np.ones(20 * MiB, np.uint8))}}}))


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False),
    st.text(max_size=300),
    st.binary(max_size=300),
    st.builds(msgpack.ExtType, st.integers(0, 127), st.binary(max_size=20)),
)


def count_values(value):
    parts = [*value, *value.values()] if type(value) is dict else value if type(value) is list else []
    return 1 + sum(map(count_values, parts))


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)), st.booleans())
def test_the_values_of_any_messagepack_are_counted_exactly(value, single):
    whole = [value, bytes(70_000), *[0] * 2000, value]
    packed = msgpack.packb(whole, use_single_float=single and "e+" not in repr(value))
    assert check_parse_size(packed, False, Limits(memory=Size(32 * MiB))) == count_values(whole) * VALUE_BYTES
