"""examples/fraud, as its README has it."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.harness import load_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "fraud"


def test_the_fraud_example_prints_what_its_readme_shows(deploy, triton):
    shutil.copytree(EXAMPLE / "models", triton.repository, dirs_exist_ok=True)
    load_model(triton, "fraud")
    tables = tomllib.loads((EXAMPLE / "inferstream.toml").read_text())

    service = deploy(**tables, topics={"create": True})
    service.start()
    try:
        command = [sys.executable, EXAMPLE / "pay.py", service.bootstrap_servers]
        printed = subprocess.run(command, capture_output=True, text=True, timeout=40, check=True).stdout
    finally:
        service.workers[0].stop()
        service.admin.delete_topics(["payments", "payments.scored"])
    assert f"```text\n{printed}```" in (EXAMPLE / "README.md").read_text()
