import base64
import json
import signal
import socket
import urllib.error
import urllib.request

import psutil
import pytest

from inferstream.config.web import WebConfig
from inferstream.errors import SetupError
from inferstream.web.listener import open_up, reserve
from tests.harness import wait_for
from tests.observability.kit import measure, request

TOKEN = "open-sesame"
FROZEN_AT_BIRTH = """
import os, runpy, signal
os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGSTOP))
runpy.run_module("inferstream", run_name="__main__")
"""


def children(worker):
    return sorted(psutil.Process(worker.pid).children(), key=psutil.Process.create_time)


def call(worker, path, authorization="", body=None):
    url, data = f"http://127.0.0.1:{worker.port}{path}", body and json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, {"Authorization": authorization})) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


@pytest.fixture(scope="module")
def pair(deploy_for_module, double):
    """Its tests run in order, and the last stops it."""
    web = {"token": TOKEN, "infer": True}
    service = deploy_for_module(partitions=2, models={"double": double}, web=web, limits={"memory": "64MiB"})
    service.start("--processes", "2")
    return service


def test_one_port_answers_for_all_processes(pair):
    worker = pair.workers[0]
    for partition in 0, 1:
        pair.ask_all([request("double")] * 10, partition=partition)
    for child in children(worker):  # While one is frozen, only the other can accept a connection.
        child.suspend()
        try:
            assert json.loads(call(worker, "/v1/infer", f"Bearer {TOKEN}", request("double"))[1])["status"] == "ok"
            assert measure(worker, "requests_total", outcome="ok") >= 20
            assert measure(worker, "processes") == 2
            assert measure(worker, "budget_bytes") == 2 * 48 * 2**20
        finally:
            child.resume()
    wait_for(lambda: measure(worker, "requests_total", outcome="ok") == 22)
    wait_for(lambda: len(json.loads(call(worker, "/status.json", f"Bearer {TOKEN}")[1])["partitions"]) == 2)


def test_a_token_guards_the_page_but_neither_the_probes_nor_the_metrics(pair):
    worker = pair.workers[0]
    password = "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
    for path in "/", "/status.json":
        wrong = ["", "Bearer wrong", "Basic !", "Basic a", "Bearer é"]
        assert {call(worker, path, authorization)[0] for authorization in wrong} == {401}
        assert call(worker, path, f"Bearer {TOKEN}")[0] == call(worker, path, password)[0] == 200
    assert [worker.get(path)[0] for path in ("/healthz", "/metrics")] == [200, 200]


def test_a_crashed_process_comes_back_ever_more_slowly_and_counts_on(pair):
    worker = pair.workers[0]
    for pause in "0.5", "1":
        wait_for(lambda: len(children(worker)) == 2)
        children(worker)[-1].kill()
        wait_for(lambda pause=pause: f"was ended by signal 9; it starts again in {pause} s" in worker.output())
        assert worker.get("/healthz")[0] == 200
        assert "is starting" in worker.get("/readyz")[1]
    worker.wait_ready()
    assert measure(worker, "requests_total", outcome="ok") >= 22
    assert measure(worker, "restarts_total") >= 1


def test_sigterm_drains_all_and_exits_0(pair):
    worker = pair.workers[0]
    running = children(worker)
    for partition in 0, 1:
        pair.ask(request("double"), partition=partition)
    worker.send_signal()
    assert worker.wait_exit() == 0
    assert not any(child.is_running() for child in running)
    assert pair.committed() == {0: 11, 1: 11}


def test_a_stuck_process_is_replaced_and_a_killed_supervisor_leaves_nothing_behind(hanging, tmp_path):
    service, fatal = hanging
    (scratch := tmp_path / "scratch").mkdir()
    worker = service.start("--processes", "2", environment={"TMPDIR": str(scratch)})
    assert service.ask(fatal)["output"] == "done"
    assert "is stuck, and is killed" in worker.output()

    running = children(worker.wait_ready())
    assert len(running) == 2
    assert list(scratch.iterdir())
    worker.send_signal(signal.SIGKILL)
    # `worker.running` is not asked, since it would kill the whole process group.
    wait_for(lambda: not any(map(is_alive, running)))
    assert list(scratch.iterdir()) == []


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_port_is_shut_while_processes_load_and_a_mistake_that_all_find_is_one_line(deploy, double):
    service = deploy(models={"double": double, "absent": {}}, topics={"replies": "observed.nowhere"})
    worker = service.start("--processes", "2", ready=False, program=("-c", FROZEN_AT_BIRTH))
    wait_for(lambda: [child.status() for child in children(worker)] == [psutil.STATUS_STOPPED] * 2)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", worker.port))
    for child in children(worker):
        child.resume()
    assert worker.wait_exit() == 1
    (line,) = worker.output().splitlines()
    assert "do not exist: observed.nowhere" in line


def test_a_port_is_ours_before_it_opens_and_free_as_soon_as_it_closes():
    port = 0
    for _ in range(2):
        with reserve(WebConfig(port=port)) as listener:
            port = listener.getsockname()[1]
            with pytest.raises(SetupError, match="already in use"):
                reserve(WebConfig(port=port))
            open_up(listener)
            with socket.create_connection(("127.0.0.1", port)):
                listener.accept()[0].close()  # The side that closes first lingers.


def test_a_port_in_use_is_one_line_of_json(deploy, double):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        environment = {"INFERSTREAM_WEB__PORT": str(taken.getsockname()[1]), "INFERSTREAM_LOG_FORMAT": "json"}
        worker = deploy(models={"double": double}).start("--processes", "2", ready=False, environment=environment)
        assert worker.wait_exit() == 1
    assert "Address already in use" in json.loads(worker.output())["message"]
