import psutil
import pytest
from confluent_kafka import KafkaException

from inferstream.config.kafka import KafkaConfig
from inferstream.local.kafka import Kafka
from inferstream.local.triton import Triton
from inferstream.streams.admin import LATEST, Admin
from tests.harness import Service, unload_model, wait_for, write_model
from tests.observability.kit import DOUBLE, measure


def test_an_idle_worker_is_unready_but_healthy_while_a_server_is_out_of_reach(tmp_path):
    for name in "first", "second":
        write_model(tmp_path / "models", name, *DOUBLE)
    (tmp_path / "kafka").mkdir()
    tables = {"models": {"first": {}, "second": {}}, "web": {"stuck_after": "3s"}}
    with (
        Kafka(tmp_path / "kafka") as kafka,
        Triton(tmp_path / "models") as triton,
        Service(kafka, triton, tmp_path / "service", **tables) as service,
    ):
        worker = service.start()
        # Once a client knows a partition's leader, librdkafka reports a time-out as an offset.
        admin, keys = Admin(KafkaConfig(bootstrap_servers=[kafka.bootstrap_servers])), [(service.requests, 0)]
        assert admin.look_up(keys, LATEST, 10)[keys[0]].offset == 0
        unload_model(triton, "second")
        wait_for(lambda: measure(worker, "model_up", model="second") == 0)
        code, text = worker.get("/readyz")
        assert code == 200
        assert "model second" in text

        servers = [psutil.Process(server.pid) for server in (triton, kafka.nodes[0])]
        for server in servers:
            server.suspend()
        with pytest.raises(KafkaException, match="TIMED_OUT"):
            admin.look_up(keys, LATEST, 0.5)
        wait_for(lambda: worker.get("/readyz")[1].count("out of reach") == 2)
        code, text = worker.get("/readyz")
        assert code == 503
        assert f"Kafka at {kafka.bootstrap_servers}" in text
        assert f"Triton at {triton.url}" in text
        assert measure(worker, "kafka_up") == measure(worker, "triton_up") == measure(worker, "ready") == 0
        assert worker.get("/healthz") == (200, "ok")
        assert len(worker.output().splitlines()) < 12

        for server in servers:
            server.resume()
        worker.wait_ready()
        for process in worker, kafka, triton:
            process.kill()


def test_a_stuck_codec_fails_the_health_check(hanging):
    service, fatal = hanging
    worker = service.start()
    assert worker.get("/healthz") == (200, "ok")
    service.send(fatal)
    wait_for(lambda: worker.get("/healthz") == (503, "the codec of model hanging has made no progress for 3s"))
    worker.send_signal()
    assert worker.wait_exit() == 0
