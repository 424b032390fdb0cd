import json
import logging
import re
import subprocess
import sys

from inferstream.telemetry.logs import RateLimit

NOISY = """
import logging, msgspec
from inferstream.telemetry import logs
from inferstream.schemas.units import Secret
from inferstream.config.web import WebConfig

logs.set_up()
logs.hide_secrets(WebConfig(token=Secret("open-sesame")))
logging.getLogger("library").warning("sent %s to https://me:hunter2@example.com/", "open-sesame")
logging.getLogger("library").warning("got %s", "a\\nERROR forged \\x1b[2J")
logging.getLogger("faust.app").error("a fault that the worker reports itself")
for number in range(50):
    logging.getLogger("inferstream.kafka").error("%s [%s] %s", "FAIL", f"client-{number}", "connection refused")
"""


def test_json_logs_name_each_trouble_in_few_lines_and_quote_no_input(used):
    output = used.worker.output()
    lines = [json.loads(line) for line in output.splitlines()]
    assert all({"time", "level", "logger", "message"} <= line.keys() for line in lines)
    assert not re.search("onerror|424242", output)
    assert len(lines) < 30
    assert any("unknown_model" in line["message"] for line in lines)
    assert any("Requests for model quoting wait" in line["message"] for line in lines)
    (stack,) = [line["traceback"] for line in lines if "traceback" in line]
    assert "faulty.py" in stack
    assert stack.endswith("KeyError")


def test_plain_logs_hide_secrets_escape_text_and_drop_chatter():
    output = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, text=True, check=True).stderr
    assert [line.split(maxsplit=3)[3] for line in output.splitlines()] == [
        "sent *** to https://***@example.com/",
        r"got a\nERROR forged \u001b[2J",
        "FAIL [client-0] connection refused",
    ]


def record(text, level=logging.WARNING):
    return logging.LogRecord("inferstream", level, "file.py", level, text, (), None)


def test_a_flood_is_cut_short_and_then_counted(monkeypatch):
    limit = RateLimit(burst=3, seconds=30)
    monkeypatch.setattr("time.monotonic", lambda: 0)
    assert [limit.filter(record(f"trouble {number}")) for number in range(10)] == [True] * 3 + [False] * 7
    monkeypatch.setattr("time.monotonic", lambda: 31)
    assert limit.filter(later := record("trouble"))
    assert later.dropped == 7


def test_a_warning_is_repeated_only_after_a_recovery():
    limit = RateLimit()
    records = [record("down"), record("down"), record("up", logging.INFO), record("down")]
    assert list(map(limit.filter, records)) == [True, False, True, True]
