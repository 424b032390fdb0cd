"""The examples: those in the manual, and the producer service and Faust microservice as their own processes."""

import ast
import asyncio
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from faust import App

from inferstream import AsyncClient
from inferstream.config.loading import load_config
from inferstream.local.process import Process, free_port
from tests.docs import ROOT, blocks
from tests.harness import load_model, unload_model, wait_for

EXAMPLES = ROOT / "examples"


def test_the_examples_of_the_manual(service, picture, monkeypatch, capsys):
    monkeypatch.chdir(picture.parent)
    shutil.copy(service.config, "inferstream.toml")
    shutil.copy(picture, "cat.jpg")
    Path("sentences.txt").write_text("one\ntwo\n")
    blocking, with_asyncio, with_faust = blocks("clients.md", "python")
    exec(blocking, {})
    assert capsys.readouterr().out == "1\n[40.]\n[3. 4.]\n[3. 4.]\nOnce upon a time"

    async def orders():
        yield {"features": [6, 3]}

    async def main():
        names = {"AsyncClient": AsyncClient, "image": picture, "texts": ["one"]}
        await eval(compile(with_asyncio, "clients.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        assert names["result"].output.embedding.tolist() == [3, 4]
        app = App("shop")
        exec(with_faust, names := {"__name__": "shop", "app": app, "orders": app.topic("orders")})
        async with names["client"]:
            await names["score"].fun(orders())

    asyncio.run(main())
    assert capsys.readouterr().out == "[2.]\n"


def test_the_examples_work_together_and_faust_stops_cleanly(deploy, triton):
    shutil.copytree(EXAMPLES / "producer/models/fraud", triton.repository / "example_fraud")
    load_model(triton, "example_fraud")
    for example in "producer", "faust_service":
        assert list(load_config(EXAMPLES / example / "inferstream.toml").models) == ["fraud"]
    service = deploy(models={"fraud": {"triton_model": "example_fraud"}}, web={"port": free_port()})
    refunds, alerts = service.create_topic(f"{service.name}-alerts.refunds"), f"{service.name}-alerts.alerts"
    cd, _, checkout, alerting = blocks("clients.md", "sh")[0].replace("python ", f"{sys.executable} ").splitlines()
    shutil.copytree(EXAMPLES, service.config.parent / "examples")
    folder = service.config.parent / cd.removeprefix("cd ")
    shutil.copy(service.config, folder)
    faust = Process("Faust", shlex.split(alerting), folder / "faust.log", environment=os.environ, directory=folder)

    def refund(id, amount):
        service.send({"id": id, "amount": amount, "card_age_days": 1}, encoding="json", topic=refunds)

    def reasons():
        return {alert["id"]: alert["reason"] for alert in service.read(alerts)}

    try:
        for id, amount in {"r1": 5, "r2": 900, "r3": "much"}.items():
            refund(id, amount)
        faust.wait_until(lambda: alerts in service.admin.list_topics(), 60)
        faust.wait_until(lambda: len(reasons()) == 2, 60)
        sockets = psutil.Process(faust.pid).net_connections()
        # Faust's own server would want the port of `inferstream dev`.
        assert [s.laddr.port for s in sockets if s.status == "LISTEN"] == [service.tables["web"]["port"]]
        decisions = subprocess.check_output(checkout, shell=True, text=True, cwd=folder)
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
