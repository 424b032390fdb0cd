import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from inferstream.schemas.report import Lag, ModelState, Report, Tally
from inferstream.web.summary import summarise

NOW = 1000


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def test_the_page_shows_the_worker_and_keeps_text_as_text(used, browser):
    origin, page = f"http://127.0.0.1:{used.worker.port}/", browser.new_page(color_scheme="light")
    complaints, fetched = [], []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(origin)

    rows = page.locator("#models tr")
    expect(rows.locator("td:first-child b")).to_have_text(["double", "quoting", "faulty", "<i>absent</i>"])
    expect(rows.last).to_contain_text("Down")
    expect(page.locator("#state")).to_have_text("Degraded")
    expect(page.locator("#partitions code")).to_have_text([f"{used.service.requests}:{n}" for n in (0, 1)])
    expect(page.locator("#errors tr").first).to_contain_text(re.compile("unknown_model . 300"))
    expect(page.locator("#errors tr")).to_have_count(4)
    expect(rows.first.locator(".batch .line")).to_have_attribute("d", re.compile(r"^M\d"))
    assert page.locator("i, img").count() == 0
    assert all(url.startswith(origin) for url in fetched)
    assert complaints == []

    def brightness():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380

    page.route("**/status.json", lambda route: route.abort())
    expect(page.locator("#state")).to_have_text("No answer")


def report(process=1, *, lag=60, waiting=0, running=0, shared=(), own=(), answered=0):
    """Of a process that has done the same in each of the last twenty seconds."""
    second = {"": Tally(stages=dict(shared)), "slow": Tally(answered=answered, stages=dict(own))}
    models = {
        "busy": ModelState("tensor", None, waiting=500, running=2, oldest=0.1),
        "slow": ModelState("tensor", None, waiting, running, oldest=lag),
    }
    history = dict.fromkeys(range(NOW - 20, NOW + 1), second)
    return Report(process, None, {}, [], None, models, [Lag("in", process, 100, lag)], {}, [], history)


@pytest.mark.parametrize(
    ("state", "stage"),
    [
        ({"lag": 0.2, "waiting": 9, "own": {"infer": 1}}, None),
        ({"waiting": 9, "own": {"encode": 0.1, "infer": 1.8}}, "infer"),
        ({"waiting": 9, "own": {"encode": 1.7, "infer": 0.2}}, "encode"),
        ({"waiting": 9, "own": {"decode": 1.7, "infer": 0.2}}, "decode"),
        ({"running": 1}, "infer"),
        ({"waiting": 9, "shared": {"write": 0.9}, "own": {"infer": 1}}, "write"),
        ({"shared": {"write": 0.1, "commit": 0.85}}, "commit"),
        ({"running": 1, "shared": {"read": 0.9}}, "read"),
        ({"shared": {"read": 0.1}}, "fetch"),
    ],
)
def test_the_bottleneck_is_the_stage_that_holds_up_the_oldest_request(state, stage):
    bottleneck = summarise([report(1, **state), report(2, **state)], NOW)["bottleneck"]
    assert (bottleneck and bottleneck["stage"]) == stage


def test_the_rates_of_processes_add_up():
    summary = summarise([report(1, answered=30), report(2, answered=12)], NOW)
    assert summary["overall"]["rate"] == 42
    assert summary["models"][1]["charts"]["rate"] == [0] * 50 + [42] * 10
