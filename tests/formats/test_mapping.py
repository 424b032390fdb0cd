"""How fields become inputs, and what is wrong with a configuration."""

import json
import re
import tomllib
from datetime import UTC, date, datetime

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferstream.errors import SetupError
from inferstream.formats.sources.event_format import SourceFormat
from inferstream.schemas.batch import Outcomes
from inferstream.schemas.signature import Signature, TensorSpec
from tests.codecs.kit import codec_for, run
from tests.docs import blocks
from tests.formats.kit import SOURCE, configure, make_source, read_all

NUMBERS = st.one_of(st.integers(-(2**63), 2**63), st.floats(allow_nan=False, allow_infinity=False), st.booleans())
VALUES = st.one_of(NUMBERS, NUMBERS, NUMBERS, st.sampled_from([None, "1", "", "true", {}]))
EVENTS = st.fixed_dictionaries(
    {"a": VALUES, "n": st.fixed_dictionaries({"b": VALUES}, optional={"c": VALUES})}, optional={"z": st.text()}
)
MAPPED = make_source(input={"x": ["a", "n.b"], "y2": "n.c"}, missing={"n.c": 7}, keep=["a", "z"])
MAPPED.check({"m": Signature((TensorSpec("x", "FP64", (2,)), TensorSpec("y2", "FP64", (1,))), (), 8)})


def read(source, event):
    (found,) = read_all(source, [event if isinstance(event, bytes) else json.dumps(event).encode()])
    return found


def input_of(source, event):
    found = read(source, event)
    assert found.failure is None
    return found.request.input


@given(EVENTS, st.sampled_from([None, 2]), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_an_event_gives_its_numbers_or_names_the_first_field_that_is_none(event, indent, encoding):
    found = read(MAPPED, json.dumps(event, indent=indent).encode(encoding))
    c = event["n"].get("c")
    fields = {"a": event["a"], "n.b": event["n"]["b"], "n.c": 7 if c is None else c}
    assert json.loads(bytes(found.request.meta)) == {"a": event["a"], "z": event.get("z")}
    if event["a"] is event["n"]["b"] is c is None:
        assert "none of its features" in found.failure.message
    elif bad := [path for path, value in fields.items() if not isinstance(value, int | float)]:
        assert f"the field '{bad[0]}'" in found.failure.message
    else:
        a, b, c = (value + 0 for value in fields.values())
        assert repr(found.request.input) == repr({"x": [a, b], "y2": [c]})


@pytest.mark.parametrize("kind", ["json", "msgpack"])
@given(st.lists(st.fixed_dictionaries({"a": VALUES}, optional={"b": VALUES}), max_size=4))
def test_each_event_of_a_batch_gives_its_own_numbers_or_fails_alone(kind, events):
    source = make_source(value=kind)
    source.check({"m": Signature((TensorSpec("x", "FP64", (2,)),), (), 8)})
    dumps = json.dumps if kind == "json" else msgpack.packb
    values = [value.encode() if kind == "json" else value for value in map(dumps, events)]
    for event, found in zip(events, read_all(source, values), strict=True):
        if bad := [name for name in "ab" if not isinstance(event.get(name), int | float)]:
            assert f"the field '{bad[0]}'" in found.failure.message
        else:
            (numbers,) = found.request.input.unpack().values()
            assert numbers == [float(event["a"]), float(event["b"])]


def test_the_manuals_source_and_transform():
    tables = tomllib.loads(blocks("sources.md", "toml")[0])
    event, reply = re.split(r"payments\S* +", blocks("sources.md", "text")[0])[1:]
    source = SourceFormat(configure(**tables), "payments")
    found = read(source, event.encode())
    assert found.request.input == {"x": [4.5, 812]}
    found.output, found.version = {"risk": {"datatype": "FP32", "shape": [1], "data": [0.004]}}, "1"
    topic, value, *_ = source.results(Outcomes.of([found])).row(0)
    assert (topic, json.loads(value)) == ("payments.scored", json.loads(reply))

    exec(*blocks("sources.md", "python"), names := {})
    config = configure(sources={"s": SOURCE | {"input": {}, "transform": "unused:here"}})
    source = SourceFormat(config, "s", transform=names["features"])
    assert read_all(source, [b'{"kind": "refund"}']) == []
    assert input_of(source, {"kind": "sale", "amount": "4.5", "items": [1, 2]}) == {"x": [4.5, 2]}


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ("v", [1, 0.5]),
        (["v", "v"], [[1, 0.5], [1, 0.5]]),
        ([["a", "a"]], [[1, 1]]),
        (["items.1.price", "v.0"], [9, 1]),
        (["geo\\.lat", "geo.lat"], [3, 4]),
        (['say "when"'], [5]),
    ],
)
def test_paths(mapping, expected):
    event = {"a": 1, "v": [True, 0.5], "items": [{}, {"price": 9}], "geo.lat": 3, "geo": {"lat": 4}, 'say "when"': 5}
    assert input_of(make_source(input={"x": mapping}), event) == {"x": expected}


def test_a_field_may_be_feature_id_and_part_of_what_is_kept():
    found = read(make_source(input={"x": ["a", "n.b"]}, id="a", keep=["n"]), {"a": 0, "n": {"b": 2}})
    assert (found.request.id, bytes(found.request.meta)) == (0, b'{"n":{"b":2}}')
    assert found.request.input == {"x": [0, 2]}


def test_other_fields_are_not_even_decoded():
    assert input_of(make_source(missing=0), b'{"a": 1, "b": null, "huge": 1e999}') == {"x": [1, 0]}


def test_pythons_nan_counts_as_null():
    assert input_of(make_source(), {"a": 1, "b": 2, "other": float("-inf")}) == {"x": [1, 2]}
    assert read(make_source(), {"a": 1, "b": float("nan")}).failure.message == "the field 'b' is missing or null"
    assert read(make_source(id="i"), {"i": "\ud800", "a": float("nan")}).failure.code == "malformed_request"


@pytest.mark.parametrize(
    "returned", [object(), {"x": [np.array([1j])]}, {"x": [10**400, float("nan")]}, {"x": "\ud800"}]
)
def test_a_transform_that_returns_nonsense_fails_its_event(returned):
    config = configure(sources={"s": SOURCE | {"input": {}, "transform": "unused:here"}})
    found = read(SourceFormat(config, "s", transform=lambda _: returned), {})
    failure = found.failure or run(codec_for("x FP32 -1 -> y FP32 1"), lambda x: x[:, :1], found.request)[0]
    assert failure.code == "invalid_input"


def test_json_may_follow_a_schema_id():
    assert input_of(make_source(), b'\0\0\0\0\7{"a": 1, "b": 2}') == {"x": [1, 2]}


def test_an_event_over_the_limit_is_refused():
    source = make_source({"limits": {"record": "10B"}})
    assert read(source, {"a": 1, "b": 2}).failure.code == "too_large"


@pytest.mark.parametrize(("task", "field"), [("embedding", "text"), ("text_generation", "prompt")])
def test_bare_text_is_what_the_task_takes(task, field):
    source = make_source({"models": {"m": {"task": task}}}, value="text", input={})
    source.check({})
    assert input_of(source, b"hello") == {field: "hello"}


@pytest.mark.parametrize(
    ("mapping", "dims", "max_batch", "message"),
    [
        ({"x": ["a", "b"]}, (3,), 8, r"its 2 fields have shape \[2\], but the model takes x FP32 \[3\]"),
        ({"x": ["a", "b"]}, (-1, 2), 0, "put the list inside another"),
        ({"x": [["a", "b"], ["a"]]}, (2, 2), 8, "differ in length"),
        ({"xx": "a"}, (3,), 8, "unknown input of the model 'xx'; the nearest known one is 'x'"),
        ({"hint": "a"}, (3,), 8, "the model also takes x"),
        ({"x": [["a", "b"]]}, (-1, 2), 0, None),
        ({"x": ["a", "b"]}, (2, 2), 8, None),
        ({"x": [["a", "b"], ["c", "d"], ["e", "f"]]}, (2,), 8, None),
    ],
)
def test_the_mapping_is_checked_against_the_model(mapping, dims, max_batch, message):
    inputs = TensorSpec("x", "FP32", dims), TensorSpec("hint", "FP32", (1,), optional=True)
    source, signatures = make_source(input=mapping), {"m": Signature(inputs, (), max_batch)}
    if message is None:
        return source.check(signatures)
    with pytest.raises(SetupError, match=message):
        source.check(signatures)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "n"}, "sources.s.model: unknown model 'n'"),
        ({"start": "01/02/2027"}, "ambiguous"),
        ({"input": {}}, "`input` is required"),
        ({"input": {"x": [1]}}, "takes the paths of fields"),
        ({"missing": {"c": 0}}, "unknown field of `input` 'c'"),
        ({"transform": "a:b"}, "remove it or `input`"),
        ({"transform": "no_such_module:f", "input": {}}, "cannot load no_such_module:f"),
        ({"value": "image", "input": {}, "id": "frame"}, "a bare image has no field 'frame'"),
        ({"value": "avro"}, r"needs `url` under \[schema_registry\]"),
        ({"to": "in"}, "would read their own replies"),
        ({"to": "inference.requests"}, "`sources.s.to` is also a request or dead-letter topic"),
        ({"topic": "inference.requests"}, "both read inference.requests"),
        ({"dead_letters": "in"}, "`dead_letters` is also a request topic"),
    ],
)
def test_a_wrong_source_is_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        make_source(**settings)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"sources": {"s": SOURCE, "t": SOURCE | {"start": "earliest"}}}, "give them the same `start`"),
        ({"sources": {"s": SOURCE, "t": SOURCE | {"topic": "out", "to": "in"}}}, "would read their own replies"),
        ({"sources": {"a/b": SOURCE}}, "needs a name of letters"),
        ({"schema_registry": {"url": "https://me:secret@registry"}}, "give the credentials as `username`"),
        ({"formats": {"mlserver": {"output": "mlserver-input"}}}, "is also a request"),
        ({"formats": {"seldon": {"models": ["n"]}}}, "unknown tensor model 'n'"),
    ],
)
def test_tables_that_clash_are_refused(tables, message):
    with pytest.raises(SetupError, match=message):
        configure(**tables)


@pytest.mark.parametrize("start", ["Earliest", "2h", "2027-01-31 09:00", date(2027, 1, 31), datetime.now(UTC)])
def test_sources_may_share_a_topic_and_feed_each_other(start):
    first = SOURCE | {"start": start, "dead_letters": "dead"}
    sources = {"a": first, "b": first, "c": SOURCE | {"topic": "out", "to": "end"}}
    config = configure(sources=sources, topics={"allowed_replies": ["*"]}, formats={"mlserver": {}})
    assert list(filter(config.allows_reply_to, ["in", "out", "dead", "mlserver-input", "other"])) == ["other"]


@pytest.mark.parametrize("kind", ["json", "msgpack"])
def test_a_lone_feature_may_be_null_but_not_absent(kind):
    source = make_source(value=kind, input={"x": "after.a"}, missing=7)
    dumps = (lambda event: json.dumps(event).encode()) if kind == "json" else msgpack.packb
    assert input_of(source, dumps({"after": {"a": None}})) == {"x": [7]}
    for after in None, {}:
        assert "none of its features" in read(source, dumps({"after": after})).failure.message


@pytest.mark.parametrize(
    ("datatype", "numbers", "expected"),
    [
        ("FP16", [0.5, 3], [0.5, 3]),
        ("FP16", [0.5, 1e9], "FP16 cannot hold"),
        ("INT64", [1, 2], [1, 2]),
        ("INT64", [1, 2.5], "whole numbers"),
        ("INT64", [1, 2**53 + 1], "restart the worker"),
    ],
)
def test_numbers_keep_their_values_if_the_model_is_replaced_by_one_of_another_datatype(datatype, numbers, expected):
    source = make_source()
    source.check({"m": Signature((TensorSpec("x", "FP32", (2,)),), (), 8)})
    requests = [read(source, dict(zip("ab", each, strict=True))).request for each in ([7, 8], numbers)]
    other, reply = run(codec_for(f"x {datatype} 2 -> y {datatype} 2"), lambda x: x, *requests)
    assert other["y"]["data"] == [7, 8]
    assert expected in reply.message if isinstance(expected, str) else reply["y"]["data"] == expected
