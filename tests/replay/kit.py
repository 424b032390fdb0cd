import json
import shlex
import subprocess
import sys

from click.testing import CliRunner

from inferstream.cli import main
from tests.docs import blocks


def examples(page):
    """The arguments of each command with which a page opens."""
    return [shlex.split(line, comments=True)[1:] for line in blocks(page, "sh")[0].splitlines()]


def command(service, *arguments):
    return [sys.executable, "-m", "inferstream", *map(str, arguments), "--config", service.config]


def run(service, *arguments, status=0):
    """In a process of its own, as anything that starts a pipeline needs."""
    service.producer.flush()
    done = subprocess.run(
        command(service, *arguments), cwd=service.config.parent, capture_output=True, text=True, timeout=50
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def call(service, *arguments, status=0):
    """In this process, which is quicker."""
    service.producer.flush()
    done = CliRunner().invoke(main, [*map(str, arguments), "--config", str(service.config)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def lines(text):
    return [json.loads(line) for line in text.splitlines()]
