"""`inferstream replay --compare`, and the example that uses it."""

import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.codecs.kit import photograph, saved
from tests.harness import load_model, write_model
from tests.replay.kit import examples, run

MARKUP = "<script>document.title='taken'</script>\x1b[2J"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def service(deploy_for_module, models):
    service = deploy_for_module(models=models, partitions=2)
    for n in range(100):
        request = {"model": "fraud", "input": {"x": [n, 0]}, "id": MARKUP if n == 99 else n}
        service.send(request, encoding="json" if n % 3 else "msgpack", partition=n % 2)
    service.send({"model": "fraud", "input": {"x": "no numbers"}})
    service.send({"model": "other", "input": {"x": [95, 0]}})
    return service


def test_differences_errors_and_worst_cases_are_reported(service):
    summary = json.loads(run(service, *examples("replay.md")[2], "--json", status=3).stdout)

    counts = {name: summary[name] for name in ("compared", "agreed", "one_failed", "both_failed", "largest_distance")}
    assert counts == {"compared": 100, "agreed": 89, "one_failed": 1, "both_failed": 1, "largest_distance": 99}
    assert (summary["baseline"]["errors"], summary["candidate"]["errors"]) == (
        {"invalid_input": 1},
        {"invalid_input": 2},
    )
    assert summary["candidate"]["versions"] == ["3"]
    assert summary["candidate"]["ms_per_request"] > 0
    assert [case["id"] for case in summary["worst"]] == [7, MARKUP, *range(98, 89, -1)]
    assert summary["worst"][1]["source"] == {"topic": service.requests, "partition": 1, "offset": 49}
    page = Page(service.config.with_name("report.html"))
    assert MARKUP in page.text
    assert "fails at 99%" in page.text
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & attributes.keys()]
    assert (service.replies(), service.dead_letters(), service.committed()) == ([], [], {})


def test_a_version_does_not_pass_by_agreeing_with_itself(service, tmp_path):
    options = "--compare", "fraud", "fraud:1", "--min-agreement", "99%", "--report", tmp_path / "page.html"
    done = run(service, "replay", *options, status=1)
    assert "Error: fraud and fraud:1 are both version 1" in done.stderr
    assert "Traceback" not in done.stderr
    assert not done.stdout + (tmp_path / "page.html").read_text()


def test_the_upgrade_example_passes_a_version_that_agrees(service, triton, tmp_path):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "INFERSTREAM_KAFKA__BOOTSTRAP_SERVERS": service.bootstrap_servers,
        "INFERSTREAM_TOPICS__REQUESTS": service.requests,
        "INFERSTREAM_TRITON__URL": triton.url,
        "INFERSTREAM_MODELS__FRAUD__TRITON_MODEL": "replayed",
    }
    service.producer.flush()
    script = Path(__file__).parents[2] / "examples/upgrade/check.sh"
    done = subprocess.run([script, "2"], env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=50)
    assert done.returncode == 0, done.stderr
    assert "100% (100 of 100)" in done.stdout
    assert "two answers agree if no number differs by more than 0.01" in done.stdout
    assert "Version 2 agrees" in done.stdout
    assert "passes at 99%" in Page(tmp_path / "report.html").text


def test_the_worst_images_stand_side_by_side(deploy, triton, tmp_path):
    tensors = {"images": ("FP32", [3, 64, 64])}, {"output0": ("FP32", [6, 84])}
    for version, boxes in (1, "[26, 28, 30, 24, 0.9, 0], [52, 36, 14, 12, 0, 0.4]"), (2, "[27, 28, 30, 24, 0.8, 0],"):
        body = f"""
        out, boxes = np.zeros((len(inputs["images"]), 6, 84), np.float32), np.array([{boxes}])
        out[:, :, : len(boxes)] = boxes.T
        return {{"output0": out}}
        """
        write_model(triton.repository, "compared", *tensors, body, version=version, config="version_policy { all {} }")
    load_model(triton, "compared")
    table = {"task": "detection", "head": "yolo", "image": {"resize": "letterbox"}, "labels": ["cat", MARKUP]}
    service = deploy(models={"compared": table})
    for name in "chelsea.png", "coffee.png":
        service.send({"model": "compared", "input": {"image": saved(photograph(name), "JPEG")}})

    done = run(service, "replay", "--compare", "compared:1", "compared:2", "--report", tmp_path / "images.html")

    assert "4 of 6 matched" in done.stdout
    assert "lost <script>" in done.stdout
    assert "\x1b" not in done.stdout
    page = Page(tmp_path / "images.html")
    pictures = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(set(pictures)) == 4
    assert all(picture.startswith("data:image/jpeg") for picture in pictures)
    assert "script" not in dict(page.tags)
