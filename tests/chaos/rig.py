"""Real servers and several deployments of workers, under load and a seeded schedule of faults."""

import os
import random
import signal
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import msgpack
from confluent_kafka import Producer
from kafka import KafkaAdminClient

from inferstream.local.kafka import Kafka
from inferstream.local.process import HOST, free_port
from inferstream.local.triton import Triton
from tests.chaos.checker import is_stable, judge, read_all
from tests.harness import QUICK_GROUPS, Service, load_model, unload_model, wait_for, write_model
from tests.proxy import Proxy

PARTITIONS = 6
MODELS = {"quick": 0, "slow": 0.15}
COMMITS_EARLY = """
from inferstream.cli import main
from inferstream.streams.ledger import Checkpoint, Ledger
Ledger.checkpoint = lambda ledger: Checkpoint(ledger.read)
main()
"""
MODES = {
    "at_least_once": ({"delivery": "at_least_once"}, {}),
    "exactly_once": ({"delivery": "exactly_once"}, {}),
    "commits_early": ({}, {"program": ("-c", COMMITS_EARLY)}),  # broken on purpose, to show that the checker sees it
}


def link_to(node):
    """Gives a broker that has not started a second listener, which is reached through the proxy returned."""
    link = Proxy(free_port())
    node.properties["listeners"] += f",LINKED://{HOST}:{link.target_port}"
    node.properties["advertised.listeners"] = f"PLAINTEXT://{HOST}:$port,LINKED://{link.url}"
    node.properties["listener.security.protocol.map"] = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LINKED:PLAINTEXT"
    return link


class Rig(ExitStack):
    """Every fault strikes all `modes` at once. Workers reach the servers through links that can be cut."""

    def __init__(self, folder, modes, *, brokers, workers, seed, protocol="classic"):
        super().__init__()
        self.chance, self.recoveries = random.Random(seed), {}
        self.kafka = Kafka(folder / "kafka", brokers=brokers, properties=QUICK_GROUPS)
        self.callback(self.kafka.kill)
        self.broker_links = [self.enter_context(link_to(node)) for node in self.kafka.nodes]
        for name, seconds in MODELS.items():
            body = f'time.sleep({seconds})\nreturn {{"y": inputs["x"] * 2}}'
            write_model(folder / "models", name, {"x": ("INT32", [1])}, {"y": ("INT32", [1])}, body, max_batch=1024)
        self.triton = Triton(folder / "models")
        self.callback(self.triton.kill)
        self.triton.launch()
        self.kafka.start()
        self.triton.start()
        self.triton_link = self.enter_context(Proxy(self.triton.port))
        shared = {"bootstrap_servers": [link.url for link in self.broker_links], "group_protocol": protocol}
        self.services = {
            mode: self.enter_context(
                Service(
                    self.kafka,
                    self.triton_link,
                    folder / mode,
                    partitions=PARTITIONS,
                    kafka=shared | {"session_timeout": "4s"} | MODES[mode][0],
                    models={name: {} for name in MODELS},
                )
            )
            for mode in modes
        }
        self.workers = {(mode, seat): self._hire(mode) for mode in modes for seat in range(workers)}
        self.seats = workers
        for worker in self.workers.values():
            worker.wait_ready()

    def run(self, requests, faults):
        """Spreads `requests` for each mode over the `faults`, given by name. Returns a `Verdict` for each mode."""
        self._due = 0
        load = threading.Thread(target=self._send, args=[requests, requests / len(faults) / 5], daemon=True)
        load.start()
        for number, fault in enumerate(faults, 1):
            print(f"fault {number} of {len(faults)}: {fault}", file=sys.stderr)
            self._due = requests * number // len(faults)
            time.sleep(self.chance.uniform(0.5, 1.5))
            getattr(self, fault)()
            for seat, worker in self.workers.items():
                assert worker.running, f"{seat} ended by itself:\n{worker.output()[-3000:]}"
        load.join()
        return {mode: self._judge(service) for mode, service in self.services.items()}

    def kill_worker(self):
        self._replace(signal.SIGKILL, -signal.SIGKILL)

    def kill_worker_that_is_behind(self):
        with self._frozen([self.triton.pid]):
            self._due += 500
            time.sleep(2)  # time to read them, and to commit
            self.kill_worker()

    def stop_worker(self):
        self._replace(signal.SIGTERM, 0)

    def freeze_worker(self):
        """Sometimes for longer than its session, and sometimes for longer than its transaction, may last."""
        with self._frozen([self.workers[seat].pid for seat in self._one_seat()]):
            time.sleep(self.chance.choice([1, 6, 12] if self.seats > 2 else [6]))

    def restart_triton(self):
        self.triton.kill()
        self.triton.start()
        self._time_recovery("Triton restarted")

    def freeze_triton(self):
        with self._frozen([self.triton.pid]):
            time.sleep(self.chance.uniform(2, 8))
        self._time_recovery("Triton hung")

    def reload_model(self):
        name = self.chance.choice(list(MODELS))
        unload_model(self.triton, name)
        time.sleep(1)
        load_model(self.triton, name)

    def cut_triton(self):
        self._cut([self.triton_link], "Triton unreachable")

    def kill_broker(self):
        self._restart_broker(lambda node: node.kill())

    def stop_broker(self):
        self._restart_broker(lambda node: node.stop())

    def cut_broker(self):
        self._cut([self.chance.choice(self.broker_links)], "one broker unreachable")

    def cut_kafka(self):
        self._cut(self.broker_links, "Kafka unreachable")

    def _hire(self, mode):
        return self.services[mode].start(ready=False, **MODES[mode][1])

    def _one_seat(self):
        number = self.chance.randrange(self.seats)
        return [seat for seat in self.workers if seat[1] == number]

    def _replace(self, signal_number, status):
        seats = self._one_seat()
        for seat in seats:
            self.workers[seat].send_signal(signal_number)
        for seat in seats:
            assert self.workers[seat].wait_exit() == status, self.workers[seat].output()[-3000:]
            self.workers[seat] = self._hire(seat[0])
        for seat in seats:
            wait_for(lambda seat=seat: self.workers[seat].get("/healthz")[0])

    @contextmanager
    def _frozen(self, pids):
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
        for pid in pids:
            os.kill(pid, signal.SIGCONT)

    def _restart_broker(self, end):
        node = self.chance.choice(self.kafka.nodes)
        end(node)
        node.start()
        self._time_recovery("broker restarted")

    def _cut(self, links, name):
        for link in links:
            link.cut()
        time.sleep(self.chance.uniform(2, 14 if self.seats > 2 else 6))
        for link in links:
            link.mend()
        self._time_recovery(name)

    def _time_recovery(self, outage):
        """How long after an outage a worker of each mode has answered something."""

        def answered(mode):
            pages = [worker.get("/metrics")[1] for (its_mode, _), worker in self.workers.items() if its_mode == mode]
            return [
                line for page in pages for line in page.splitlines() if line.startswith("inferstream_requests_total")
            ]

        began, before = time.monotonic(), {mode: answered(mode) for mode in self.services}
        self._due += 100
        for mode in self.services:
            wait_for(lambda mode=mode: answered(mode) != before[mode])
        self.recoveries.setdefault(outage, []).append(time.monotonic() - began)

    def _send(self, count, rate):
        producer = Producer(
            {
                "bootstrap.servers": self.kafka.bootstrap_servers,
                "enable.idempotence": True,
                "log_level": 0,
                "reconnect.backoff.max.ms": 200,
                "metadata.recovery.strategy": "none",
            }
        )
        chance, sent = random.Random(0), 0
        while sent < max(count, self._due):
            for number in range(sent, min(self._due, sent + int(rate / 20) + 1)):
                x = "bad" if chance.random() < 0.002 else number
                value = msgpack.packb({"id": number, "model": chance.choice(list(MODELS)), "input": {"x": [x]}})
                for service in self.services.values():
                    while len(producer) > 90_000:
                        producer.poll(0.1)
                    producer.produce(
                        service.requests, value, b"%d" % chance.randrange(500), headers=[("n", b"%d" % number)]
                    )
                sent += 1
            producer.poll(0)
            time.sleep(0.05)
        producer.flush()

    def _judge(self, service):
        servers = self.kafka.bootstrap_servers
        requests = read_all(servers, service.requests, PARTITIONS)
        service.admin.close()  # It may not have outlasted the faults.
        service.admin = KafkaAdminClient(bootstrap_servers=servers)
        wait_for(lambda: sum(service.committed().values()) == len(requests), 120)
        topics = {service.replies_topic: PARTITIONS, service.dead_topic: 1}
        for topic, partitions in topics.items():
            wait_for(partial(is_stable, servers, topic, partitions), 30)
        return judge(requests, *(read_all(servers, topic, partitions) for topic, partitions in topics.items()))


FAULTS = [
    *("kill_worker", "kill_worker_that_is_behind", "stop_worker", "freeze_worker"),
    *("restart_triton", "freeze_triton", "cut_triton", "reload_model"),
    *("kill_broker", "stop_broker", "cut_broker", "cut_kafka"),
]
