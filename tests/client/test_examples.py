"""The producer service and the Faust microservice, together, as their own processes."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from inferstream.config import load_config
from inferstream.local.process import Process, free_port
from tests.harness import load_model, unload_model, wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_examples_work_together_and_faust_stops_cleanly(deploy, triton):
    shutil.copytree(EXAMPLES / "producer/models/fraud", triton.repository / "example_fraud")
    load_model(triton, "example_fraud")
    for example in "producer", "faust_service":
        assert list(load_config(EXAMPLES / example / "inferstream.toml").models) == ["fraud"]
    service = deploy(models={"fraud": {"triton_model": "example_fraud"}}, web={"port": free_port()})
    refunds, alerts = service.create_topic(f"{service.name}-alerts.refunds"), f"{service.name}-alerts.alerts"
    folder = service.config.parent
    command = ["env", "-C", folder, sys.executable, EXAMPLES / "faust_service/alerts.py", "worker", "-l", "info"]
    faust = Process("Faust", command, folder / "faust.log", environment=os.environ)

    def refund(id, amount):
        service.send({"id": id, "amount": amount, "card_age_days": 1}, encoding="json", topic=refunds)

    def reasons():
        return {alert["id"]: alert["reason"] for alert in service.read(alerts)}

    try:
        for id, amount in {"r1": 5, "r2": 900, "r3": "much"}.items():
            refund(id, amount)
        faust.wait_until(lambda: alerts in service.admin.list_topics(), 60)
        faust.wait_until(lambda: len(reasons()) == 2, 60)
        payments = (EXAMPLES / "producer/payments.jsonl").read_text()
        command = [sys.executable, EXAMPLES / "producer/checkout.py"]
        decisions = subprocess.check_output(command, input=payments, text=True, cwd=folder)
        assert decisions == "p1 approved\np2 declined\np3 approved\np4 approved\n"
        faust.wait_until(lambda: len(reasons()) == 4, 60)
        assert reasons() == {
            "r2": "risky refund",
            "r3": "not scored: invalid_input",
            "p2": "risky payment on c-42",
            "p4": "risky payment on c-99",
        }

        for number in range(1000):
            refund(f"late{number}", 900)
        wait_for(lambda: len(reasons()) > 4)
        os.kill(faust.pid, signal.SIGTERM)
        wait_for(lambda: not faust.running)
        assert faust.returncode == 0, faust.output()
    finally:
        faust.stop(5)
        unload_model(triton, "example_fraud")

    assert {reason for id, reason in reasons().items() if id.startswith("late")} == {"risky refund"}
    assert service.committed() == {0: len(service.replies())} == {0: len(service.read(service.requests))}
    assert "Traceback" not in faust.output()
