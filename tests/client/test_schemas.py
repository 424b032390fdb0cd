import base64
import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from inferstream.cli import main
from tests.client.conftest import ROLES

PUBLISHED = Path(__file__).parents[2] / "docs/schemas"


def is_valid(message, *names):
    schemas = [json.loads((PUBLISHED / f"{name}.json").read_text()) for name in names]
    return all(Draft202012Validator(schema).is_valid(message) for schema in schemas)


def test_the_published_schemas_are_current(tmp_path):
    assert CliRunner().invoke(main, ["schema", "--out", str(tmp_path)]).exit_code == 0
    made, published = ({file.name: file.read_text() for file in folder.iterdir()} for folder in (tmp_path, PUBLISHED))
    assert made == published, "run `inferstream schema --out docs/schemas`"
    assert CliRunner().invoke(main, ["schema", "reply"]).stdout == published["reply.json"]
    for text in published.values():
        Draft202012Validator.check_schema(json.loads(text))


def test_real_requests_and_replies_validate(service, picture):
    image = {"image": base64.b64encode(picture.read_bytes()).decode()}
    cases = [(task, {"model": task, "input": image}) for task in ROLES] + [
        ("tensor", {"model": "double", "input": {"x": [1]}, "id": 1, "meta": [None], "params": {"outputs": ["y"]}}),
        ("tensor", {"model": "double", "input": {"x": {"datatype": "FP32", "shape": [1], "data": "AAAAAA=="}}}),
        ("tensor", {"model": "double", "input": {"x": [1] * 300_000}}),  # Its output goes to the store.
        ("detection", {"model": "detection", "input": image, "params": {"min_score": 0.9}, "version": 1}),
        ("text_generation", {"model": "text_generation", "input": {"prompt": "hi"}, "params": {"stream": True}}),
        ("text_to_image", {"model": "text_to_image", "input": {"prompt": "hi", "steps": 2}}),
    ]
    replies = service.ask_all([request for _, request in cases], encoding="json")
    for (task, request), reply in zip(cases, replies, strict=True):
        assert reply["status"] == "ok", reply.body
        assert "ref" in str(reply["output"])[:20] or is_valid(request, "request", task)
        assert is_valid(reply.body, "reply", task)
        assert not is_valid(reply.body | {"output": {"wrong": 1}}, task)
    partials = [reply.body for reply in service.replies() if reply.is_json and reply["status"] == "partial"]
    assert partials
    assert all(is_valid(partial, "reply", "text_generation") for partial in partials)


@pytest.mark.parametrize(
    ("task", "request_"),
    [
        ("tensor", {"model": "double"}),
        ("tensor", {"model": "double", "input": {"x": [1]}, "inptu": 1}),
        ("tensor", {"model": "double", "input": {"x": {"datatype": "FP33", "shape": [1], "data": [1]}}}),
        ("detection", {"model": "detection", "input": {}}),
        ("text_generation", {"model": "text_generation", "input": {"prompt": "hi"}, "params": {"top_p": 2}}),
    ],
)
def test_what_the_worker_refuses_does_not_validate(service, task, request_):
    reply = service.ask(request_, encoding="json")
    assert reply["status"] == "error"
    assert is_valid(reply.body, "reply", task)
    assert not is_valid(request_, "request", task)
