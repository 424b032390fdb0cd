"""`inferstream send`, to a real worker."""

import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from inferstream.cli import main
from tests.docs import blocks

GRAY = (128, 128, 128)


@pytest.fixture
def send(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def send(*arguments, **options):
        result = CliRunner().invoke(
            main, ["send", "--config", str(service.config), *arguments], catch_exceptions=False, **options
        )
        result.replies = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    return send


def test_the_examples_of_the_manual(send, picture):
    Path("photos").mkdir()
    picture.rename("photos/a.png")
    Path("payments.csv").write_text("txn,card_age,amount\nt1,2,4000\n")
    replies = []
    for line in blocks("send.md", "sh")[0].splitlines():
        before, _, arguments = line.partition(" > ")[0].partition("inferstream send ")
        replies += send(*shlex.split(arguments), input="".join(shlex.split(before)[1:2])).replies
    assert [(reply["id"], reply["status"]) for reply in replies] == [
        ("photos/a.png", "ok"),
        ("t1", "ok"),
        ("-:1", "ok"),
    ]
    assert replies[1]["output"]["risk"]["data"] == [2000]
    assert Path("boxes/a.drawn.png").exists()


def test_replies_come_in_order_and_a_failure_sets_the_status(send):
    np.save("a.npy", [1.0, 2.0])
    Path("b.csv").write_text("p;q\r\n1,5;2\r\nn/a;2\r\n")
    Path("c.jsonl").write_text("".join(f'{{"x": [{n}]}}\n' for n in range(500)) + '{"z": [1]}')
    result = send("double:1", "a.npy", "b.csv", "c.jsonl", "-", input="[9]\n")

    assert result.exit_code == 1
    assert "2 of 505 inputs failed; the first was b.csv:3: invalid_input: line 3: column 'p'" in result.stderr
    output = {"y": {"datatype": "FP32", "shape": [2], "data": [2, 4]}}
    assert result.replies[0] == {"id": "a.npy", "status": "ok", "model": "double", "version": "1", "output": output}
    data = [r["output"]["y"]["data"] if r["status"] == "ok" else r["id"] for r in result.replies[1:]]
    assert data == [[3, 4], "b.csv:3", *([2 * n] for n in range(500)), "c.jsonl:501", [18]]


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("-p", "top_k", "NAME=VALUE"),
        ("--timeout", "5", "30s"),
        ("--encoding", "ansi?!x", "unknown encoding"),
        ("--encoding", "base64", "not a text encoding"),
    ],
)
def test_a_bad_option_says_what_is_wrong(option, value, cause, tmp_path):
    result = CliRunner().invoke(main, ["send", "--config", str(tmp_path / "none"), "double", "-", option, value])
    assert result.exit_code == 2
    assert option in result.stderr
    assert cause in result.stderr


def test_texts_and_parameters_over_http_without_a_configuration_file(service, tmp_path):
    arguments = ["send", "--url", service.url, "--config", str(tmp_path / "none"), "text_generation", "-"]
    environment = {"INFERSTREAM_WEB__TOKEN": service.token}
    result = CliRunner().invoke(main, [*arguments, "-p", "temperature=0.5"], "tell\ncafé\n", environment)
    told, echoed = (json.loads(line)["output"]["text"] for line in result.stdout.splitlines())
    assert (result.exit_code, json.loads(told)["temperature"], echoed) == (0, 0.5, "café")


@pytest.mark.parametrize(
    ("task", "marked", "untouched"),
    [
        ("detection", [(10, 20), (29, 24)], [(20, 20), (35, 28)]),
        ("keypoint", [(15, 20)], [(25, 20)]),
        ("instance_segmentation", [(25, 20)], [(15, 20)]),
        ("semantic_segmentation", [(35, 25)], [(25, 25)]),
    ],
)
def test_draw(send, task, marked, untouched):
    Path("in/sub").mkdir(parents=True)
    Image.new("RGB", (40, 30), GRAY).save("in/a.png")
    (turned := Image.Exif())[0x0112] = 6
    Image.new("RGB", (30, 40), GRAY).save("in/sub/a.png", exif=turned)

    assert [reply["id"] for reply in send(task, "in", "--draw", "out").replies] == ["in/a.png", "in/sub/a.png"]
    for name in "a.drawn.png", "a-2.drawn.png":
        with Image.open(f"out/{name}") as drawn:
            assert drawn.size == (40, 30)
            assert GRAY not in map(drawn.getpixel, marked)
            assert set(map(drawn.getpixel, untouched)) == {GRAY}


def test_a_picture_that_cannot_be_drawn_stops_nothing(send, picture, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    result = send("detection", str(picture), "--draw", "out")
    assert (result.exit_code, len(result.replies)) == (0, 1)
    assert "gray.png: not drawn: " in result.stderr


def test_generated_images_are_saved(send):
    Path("prompts.csv").write_text("id,prompt\n../lighthouse,a lighthouse\n")
    assert send("text_to_image", "prompts.csv", "-p", "samples=2", "--draw", "out").exit_code == 0
    assert sorted(file.name for file in Path("out").iterdir()) == ["lighthouse-2.drawn.jpg", "lighthouse.drawn.jpg"]


def test_mistakes_take_one_line(send):
    Path("empty.csv").touch()
    assert send("duoble", "empty.csv").stderr == "Error: unknown model 'duoble'; the nearest known one is 'double'\n"
    assert send("double", "empty.csv").stderr == "Error: found nothing to send in empty.csv\n"


def test_it_stops_when_no_worker_answers(deploy):
    idle = deploy(models={"m": {}})
    arguments = ["send", "--config", str(idle.config), "m", "-", "--timeout", "50ms"]
    result = CliRunner().invoke(main, arguments, "[1]\n" * 1000)
    assert (result.exit_code, len(result.stdout.splitlines())) == (1, 4)
    assert "is a worker running" in result.stderr


def test_a_terminal_gets_a_bar_and_the_output_stays_clean(service, picture):
    terminal, stderr = pty.openpty()
    command = [sys.executable, "-m", "inferstream", "send", "--config", service.config, "classification", picture]
    output = subprocess.check_output(command, stderr=stderr, env=os.environ | {"TERM": "xterm"})
    os.close(stderr)
    shown = b""
    with suppress(OSError), open(terminal, "rb", 0) as screen:  # noqa: PTH123
        while chunk := screen.read(4096):
            shown += chunk
    assert json.loads(output)["output"]["category"] == "1"
    assert b"100%" in shown
    assert b"1 answered in" in shown


@pytest.mark.parametrize(
    ("model", "file", "option", "value"),
    [
        ("double", "a.jsonl", "--column", "x"),
        ("double", "a.json", "--id", "x"),
        ("double", "a.jsonl", "--decimal", ","),
        ("text_generation", "a.csv", "--decimal", ","),
        ("double", "a.npy", "--encoding", "cp1251"),
        ("double", "a.jsonl", "--draw", "out"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(send, model, file, option, value):
    Path(file).write_text("[1]")
    result = send(model, file, option, value)
    assert (result.exit_code, result.replies, result.stderr.split()[1]) == (1, [], option)
