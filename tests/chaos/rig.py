"""Real servers and several deployments of workers, under a seeded schedule of faults and awkward traffic.

A step sends a burst into the steady traffic, strikes with a fault, and waits until the workers have caught up.
"""

import os
import random
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from inferstream.local.kafka import Kafka
from inferstream.local.process import HOST, free_port
from inferstream.local.triton import Triton
from tests.chaos import traffic
from tests.chaos.checker import STALLED
from tests.chaos.deployment import MEMORY, Deployment
from tests.chaos.models import SECRET, TABLES, write_models
from tests.chaos.sender import MAIN_TOPIC, Sender
from tests.harness import QUICK_GROUPS, Service, load_model, unload_model, wait_for
from tests.proxy import Proxy

CHECKOUT = Path(__file__).parents[2]
PARTITIONS = 6
OUTAGE_GRACE = 6
PATIENCE = 60
"""The seconds without progress, once a fault has ended, that count as a stall."""
BROKERS = QUICK_GROUPS | {
    "message.max.bytes": str(2**23),
    # So that the records that the rig deletes soon leave the disk.
    "log.segment.bytes": str(2**24),
    "log.retention.check.interval.ms": "2000",
    "log.initial.task.delay.ms": "0",
    "log.segment.delete.delay.ms": "1000",
}
COMMITS_EARLY = """
from inferstream.cli import main
from inferstream.streams.ledger import Checkpoint, Ledger
Ledger.checkpoint = lambda ledger: Checkpoint(ledger.read)
main()
"""
MODES = {
    "at_least_once": ("at_least_once", ("-m", "inferstream")),
    "exactly_once": ("exactly_once", ("-m", "inferstream")),
    "commits_early": ("at_least_once", ("-c", COMMITS_EARLY)),  # broken on purpose, to show that the checker sees it
}
FAULTS = [
    *("kill_worker", "kill_worker_that_is_behind", "stop_worker", "freeze_worker"),
    *("restart_triton", "freeze_triton", "cut_triton", "reload_model", "hang_model"),
    *("kill_broker", "stop_broker", "cut_broker", "cut_kafka", "add_partitions", "recreate_topics"),
]


def link_to(node):
    """Gives a broker that has not started a second listener, which is reached through the proxy returned."""
    link = Proxy(free_port())
    node.properties["listeners"] += f",LINKED://{HOST}:{link.target_port}"
    node.properties["advertised.listeners"] = f"PLAINTEXT://{HOST}:$port,LINKED://{link.url}"
    node.properties["listener.security.protocol.map"] = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LINKED:PLAINTEXT"
    return link


class Rig:
    """Every fault strikes all `modes` at once. Workers reach the servers through links that can be cut.

    The workers run the code in `checkout`. Unless `keeps_records`, records are deleted once they have been checked.
    """

    def __init__(
        self, folder, modes, *, brokers, workers, seed, protocol="classic", checkout=CHECKOUT, keeps_records=False
    ):
        self.recoveries = {}
        """For each fault, the seconds from its end until all that had been sent was committed."""
        self._seed, self._seats, self._keeps_records = seed, workers, keeps_records
        self._chance, self._bursts = random.Random(f"faults {seed}"), random.Random(f"bursts {seed}")
        self._outages, self._stalled_at, self._caught_up_to = [], {}, 0
        with ExitStack() as self._stack:  # which ends the servers if the start fails
            self._start_servers(folder, brokers)
            self.deployments = {mode: self._deploy(folder / mode, *MODES[mode], protocol, checkout) for mode in modes}
            for deployment in self._all:
                deployment.measure_idle()
            self._sender = Sender(self.kafka.bootstrap_servers, {each.prefix: each.sent for each in self._all})
            self._stack = self._stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, requests, first_burst, steps):
        """Spreads `requests` over the `steps`, each the names of a burst and a fault. Returns a `Verdict` by mode.

        No model has answered anything when `first_burst` comes.
        """
        self._announce(f"the start, with {first_burst}")
        self._sender.send(traffic.BURSTS[first_burst](self._bursts))
        self._catch_up()
        self._sender.stream(traffic.steady(random.Random(f"steady {self._seed}")), rate=requests / len(steps) / 6)
        for number, (burst, fault) in enumerate(steps, 1):
            self._announce(f"step {number} of {len(steps)}, {fault} with {burst}")
            self._sender.due = requests * number // len(steps)
            self._sender.send(traffic.BURSTS[burst](self._bursts))
            self._sleep(self._chance.uniform(0.2, 1.2))
            getattr(self, fault)()
            self._sender.send(traffic.for_each_model(self._bursts))
            self.recoveries.setdefault(fault, []).append(self._catch_up())
            self._check()
        self._announce("the end")
        self._sender.finish_stream()
        self._stalled_at.clear()  # Whatever can still be answered is waited for.
        self._catch_up()
        self._end_workers(range(self._seats), signal.SIGTERM)
        for deployment in self._all:
            deployment.workers.clear()
            deployment.lag(deployment.sent.ends)  # for the last commits
        for deployment in self._wait(self._all, lambda each: int(not each.is_stable(each.partitions))):
            deployment.findings.add(STALLED, "an open transaction", "it outlasted every worker")
        self._check()
        return {mode: deployment.verdict() for mode, deployment in self.deployments.items()}

    def kill_worker(self):
        self._replace_worker(signal.SIGKILL)

    def kill_worker_that_is_behind(self):
        with self._frozen_triton():
            self._sender.send(traffic.for_each_model(self._bursts))
            self._sleep(2)  # time to read them, and to commit
            self.kill_worker()

    def stop_worker(self):
        self._replace_worker(signal.SIGTERM)

    def freeze_worker(self):
        """Sometimes for longer than its session, and sometimes for longer than its transaction, may last."""
        seat = self._chance.randrange(self._seats)
        for deployment in self._all:
            deployment.signal(seat, signal.SIGSTOP)
        self._sleep(self._chance.choice([1, 6, 12] if self._seats > 2 else [6]))
        for deployment in self._all:
            deployment.signal(seat, signal.SIGCONT)

    def restart_triton(self):
        self.triton.kill()
        self.triton.start()

    def freeze_triton(self):
        with self._frozen_triton():
            self._sleep(self._chance.uniform(2, 8))

    def cut_triton(self):
        self._cut([self._triton_link])

    def reload_model(self):
        name, began = self._chance.choice(["quick", "slow"]), time.monotonic()
        unload_model(self.triton, name)
        self._sleep(1)
        load_model(self.triton, name)
        if time.monotonic() - began > OUTAGE_GRACE - 1:  # Workers need a moment to see that it is back.
            self._outages.append(name)

    def hang_model(self):
        """It hangs until a request for another model, behind more than fits in memory, has been answered."""
        hang, key = self.triton.repository / "slow/hang", self._chance.randrange(1, traffic.KEYS)
        topics = [traffic.PROBE.reply_to]
        before = {each: each.ends(topics) for each in self._not_stalled()}
        hang.touch()
        self._outages.append("slow")
        self._sender.send(traffic.backlog(self._bursts, traffic.SLOW, key))
        self._sender.send([traffic.row(self._bursts, traffic.PROBE, key)])
        for deployment in self._wait(before, lambda each: int(each.ends(topics) == before[each])):
            deployment.findings.add(STALLED, "a healthy model beside a hung one", f"during {deployment.step}")
        hang.unlink()

    def kill_broker(self):
        self._restart_broker(lambda node: node.kill())

    def stop_broker(self):
        self._restart_broker(lambda node: node.stop())

    def cut_broker(self):
        self._cut([self._chance.choice(self._broker_links)])

    def cut_kafka(self):
        self._cut(self._broker_links)

    def add_partitions(self):
        """One to the request topic, and one to the reply topic."""
        for deployment in self._all:
            topic = deployment.topic(MAIN_TOPIC)
            before = self._sender.partition_count(topic)
            deployment.add_partitions()
            wait_for(lambda topic=topic, before=before: self._sender.partition_count(topic) > before)

    def recreate_topics(self):
        """While the requests wait for memory. Their new log ends beyond the old one and short of it, in turn."""
        self._wait(self._all, lambda each: int(not each.is_stable([traffic.TO_RECREATED.reply_to])))
        self._check()
        generation = self._all[0].generation
        with self._frozen_triton():
            self._sender.send_to_recreated(traffic.backlog(self._bursts, traffic.DOOMED, 1), generation)
            self._sleep(2)  # time to read as many as fit
            for deployment in self._all:
                deployment.recreate_topics()
            count = 1000 if generation % 2 else 50
            fresh = (traffic.row(self._bursts, traffic.QUICK, 1) for _ in range(count))
            self._sender.send_to_recreated(fresh, generation + 1)

    @property
    def _all(self):
        return list(self.deployments.values())

    def _start_servers(self, folder, brokers):
        self.kafka = Kafka(folder / "kafka", brokers=brokers, properties=BROKERS)
        self._stack.callback(self.kafka.kill)
        self._broker_links = [self._stack.enter_context(link_to(node)) for node in self.kafka.nodes]
        write_models(folder / "models")
        self.triton = Triton(folder / "models", log=folder / "triton.log")
        self._stack.callback(self.triton.kill)
        self.triton.launch()
        self.kafka.start()
        self.triton.start()
        self._triton_link = self._stack.enter_context(Proxy(self.triton.port))

    def _deploy(self, folder, delivery, program, protocol, checkout):
        kafka = {
            "bootstrap_servers": [link.url for link in self._broker_links],
            "group_protocol": protocol,
            "session_timeout": "4s",
            "delivery": delivery,
        }
        limits = {"memory": f"{MEMORY}B", "outage_grace": f"{OUTAGE_GRACE}s"}
        deployment = Deployment(
            Service(
                self.kafka, self._triton_link, folder, partitions=PARTITIONS, kafka=kafka, limits=limits, models=TABLES
            ),
            partitions=PARTITIONS,
            secrets=[SECRET.encode(), bytes(self.triton.repository)],
            # -P keeps the working directory, which may be another checkout, off the path.
            start_options={"program": ("-P", *program), "environment": {"PYTHONPATH": str(checkout)}},
        )
        self._stack.callback(deployment.close)
        deployment.start(self._seats)
        return deployment

    def _announce(self, step):
        print(time.strftime("%X"), step, file=sys.stderr)
        for deployment in self._all:
            deployment.step = step

    def _sleep(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for deployment in self._all:
                deployment.supervise()
            time.sleep(0.1)

    def _wait(self, deployments, remaining):
        """Waits until `remaining(deployment)` is 0 for each. Returns those for which it stopped falling instead."""
        waiting, stalled = dict.fromkeys(deployments, (float("inf"), 0)), []
        while waiting:
            for deployment, (least, since) in list(waiting.items()):
                left = remaining(deployment)
                if left == 0:
                    del waiting[deployment]
                elif left < least:
                    waiting[deployment] = left, time.monotonic()
                elif time.monotonic() - since > PATIENCE:
                    del waiting[deployment]
                    stalled.append(deployment)
            self._sleep(0.2 if waiting else 0)
        return stalled

    def _not_stalled(self):
        """A deployment is not waited for again until it has got past the place where it stalled."""
        self._stalled_at = {each: ends for each, ends in self._stalled_at.items() if each.lag(ends)}
        return [each for each in self._all if each not in self._stalled_at]

    def _catch_up(self):
        """Waits until all that has been sent is committed. Returns how long that took."""
        began = time.monotonic()
        with self._sender.paused():
            count, ends = self._sender.count, {each: dict(each.sent.ends) for each in self._all}
        for deployment in self._wait(self._not_stalled(), lambda each: each.lag(ends[each])):
            self._stalled_at[deployment] = ends[deployment]
            example = f"{deployment.lag(ends[deployment]):,} records were left after {deployment.step}"
            deployment.findings.add(STALLED, f"no progress for {PATIENCE} s", example)
        for deployment in self._all:
            numbers = range(self._caught_up_to, self._sender.count)
            deployment.checker.outages += [(model, numbers) for model in self._outages]
        self._outages, self._caught_up_to = [], count
        return time.monotonic() - began

    def _check(self):
        with self._sender.paused():
            for deployment in self._all:
                deployment.check()
                if not self._keeps_records:
                    deployment.free_disk()

    def _end_workers(self, seats, signal_number):
        places = [(deployment, seat) for deployment in self._all for seat in seats]
        # One that is still starting has no handler for the signal yet.
        self._wait(self._not_stalled(), lambda each: sum(not each.workers[seat].get("/healthz")[0] for seat in seats))
        for deployment, seat in places:
            deployment.signal(seat, signal_number)
        for deployment, seat in places:
            deployment.wait_for_exit(seat, 0 if signal_number == signal.SIGTERM else -signal_number, PATIENCE)

    def _replace_worker(self, signal_number):
        seat = self._chance.randrange(self._seats)
        self._end_workers([seat], signal_number)
        for deployment in self._all:
            deployment.replace(seat)

    @contextmanager
    def _frozen_triton(self):
        os.kill(self.triton.pid, signal.SIGSTOP)
        yield
        os.kill(self.triton.pid, signal.SIGCONT)

    def _restart_broker(self, end):
        node = self._chance.choice(self.kafka.nodes)
        end(node)
        node.start()

    def _cut(self, links):
        for link in links:
            link.cut()
        self._sleep(self._chance.uniform(2, 14 if self._seats > 2 else 6))
        for link in links:
            link.mend()
