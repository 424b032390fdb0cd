"""Topics, brokers and configurations that change under a group."""

import json
import random
from contextlib import ExitStack, closing

import msgpack
import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from kafka import KafkaProducer, TopicPartition

from inferstream.local.kafka import Kafka
from inferstream.local.process import HOST, free_port
from tests.harness import QUICK_GROUPS, TopicReader, wait_for
from tests.proxy import Proxy
from tests.replay.kit import run as run_apart
from tests.security.kit import run
from tests.worker.steerable import results
from tests.worker.test_reply_topics import alter, count, recreate


def put(service, topic, values, partition=0):
    """With a producer of its own, which has no stale picture of the topic."""
    producer = KafkaProducer(bootstrap_servers=service.bootstrap_servers)
    for sent in [producer.send(topic, value, partition=partition) for value in values]:
        sent.get()
    producer.close()


def events(numbers):
    return [json.dumps({"n": number}).encode() for number in numbers]


def source(service, name, model, **keys):
    topic, to = f"{service.name}.events", service.replies_topic
    table = {"topic": topic, "start": "latest", "model": model.name, "input": {"x": ["n"]}, "id": "n", "to": to}
    service.tables.setdefault("sources", {})[name] = table | keys
    service.write_config()


def ids(replies):
    return sorted(reply["id"] for reply in replies)


def stop(worker):
    worker.send_signal()
    assert worker.wait_exit() == 0, worker.output()


def test_a_latest_source_skips_only_what_is_older_than_its_group(deploy, models):
    model, _ = models
    service = deploy(models={model.name: {}})
    topic = service.create_topic(f"{service.name}.events")
    source(service, "s", model)
    put(service, topic, events([100]))
    stop(service.start())

    service.admin.create_partitions({topic: 2})
    put(service, topic, events([1, 2]), partition=1)
    worker = service.start()
    assert ids(service.replies(2)) == [1, 2]
    stop(worker)

    recreate(service, topic)
    put(service, topic, events([3, 4, 5]))
    worker = service.start()
    service.replies(5)
    stop(worker)
    assert ids(service.replies()) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("delivery", ["at_least_once", "exactly_once"])
def test_a_topic_that_is_created_again_is_read_from_its_start(deploy, models, delivery):
    model, _ = models
    service = deploy(kafka={"delivery": delivery}, limits={"memory": "32MiB"}, models={model.name: {}})
    worker = service.start()

    def send(numbers, **fields):
        put(service, service.requests, [msgpack.packb(model.request(number, **fields)) for number in numbers])

    send(range(10))
    service.replies(10)
    recreate(service, service.requests)  # while it is being read
    send(range(10, 40))
    service.replies(40)
    assert results(service.replies()) == list(range(40))

    model.set("stall")
    send(range(1000, 1150), meta="m" * 100_000)
    pool = 'inferstream_budget_used_bytes{pool="requests"}'
    wait_for(lambda: any(float(s.split()[1]) > 6e6 for s in worker.get("/metrics")[1].splitlines() if pool in s))
    recreate(service, service.requests)  # while it is paused
    send(range(40, 400))
    model.clear("stall")
    wait_for(lambda: service.committed() == {0: 360})
    assert [number for number in results(service.replies()) if number < 1000] == list(range(400))


def test_an_offset_that_outlived_its_topic_is_void(deploy, models):
    """As when a worker commits just after the topic was created again."""
    model, _ = models
    service = deploy(models={model.name: {}})
    worker = service.start()
    service.ask(model.request(0))
    stop(worker)
    offsets = service.admin.list_group_offsets(service.name)[service.name]
    recreate(service, service.requests)
    wait_for(lambda: not service.committed())
    service.admin.alter_group_offsets(service.name, offsets)
    put(service, service.requests, [msgpack.packb(model.request(number)) for number in (1, 2)])
    service.start()
    assert results(service.replies(3)) == [0, 1, 2]


def test_a_compacted_request_topic_must_be_meant(deploy, models):
    model, _ = models
    service = deploy(models={model.name: {}})
    alter(service, service.requests, "cleanup.policy", "compact")
    worker = service.start(ready=False)
    assert worker.wait_exit() == 1
    assert "`topics.compacted`" in worker.output()
    service.tables["topics"]["compacted"] = [service.requests]
    service.write_config()
    service.start()
    assert results([service.ask(model.request(1))]) == [1]


def test_a_source_may_read_what_another_writes(deploy, models):
    model, _ = models
    service = deploy(models={model.name: {}})
    topic = service.create_topic(f"{service.name}.events")
    between = service.create_topic(f"{service.name}.between")
    source(service, "a", model, to=between)
    source(service, "b", model, topic=between, input={"x": "output.y.data"}, id="id")
    assert run("doctor", "--config", service.config).exit_code == 0
    service.start()
    put(service, topic, events([3]))
    assert service.replies(1)[0]["output"]["y"]["data"] == [12]


def test_what_is_renamed_while_it_is_behind_is_answered_once(deploy, models):
    slow, quick = models
    service = deploy(limits={"drain": "100ms"})
    topic, own = service.create_topic(f"{service.name}.events"), service.create_topic(f"{service.name}.own")

    def start(team, source_name, source_model):
        tables = {slow.name: {}, quick.name: {}, team: {"triton_model": slow.name, "topic": own}}
        service.tables |= {"models": tables, "sources": {}}
        source(service, source_name, source_model)
        source(service, "quick", quick, to=service.dead_topic + ".no")
        return service.start()

    others = service.create_topic(service.dead_topic + ".no")
    slow.set("stall")
    worker = start("team/m", "s", slow)
    put(service, topic, events([1, 2]))
    put(service, own, [msgpack.packb(r) for r in ({"id": 3, "input": {"x": [3]}}, quick.request(4))])
    service.replies(1)
    service.read(others, 2)
    stop(worker)
    stop(start("team/m", "s", slow))
    slow.clear("stall")
    worker = start("team/n", "t", quick)
    service.replies(4)
    stop(worker)
    assert (ids(service.replies()), ids(service.read(others))) == ([1, 2, 3, 4], [1, 2])


def test_more_models_behind_than_a_commit_can_name_repeat_nothing_and_block_nothing_for_good(deploy, models):
    model, _ = models
    absent = [f"absent-{number}-{random_text(number)}" for number in range(40)]
    tables = {name: {"triton_model": "absent"} for name in absent} | {model.name: {}}
    service = deploy(kafka={"delivery": "exactly_once"}, limits={"drain": "100ms"}, models=tables)
    worker = service.start()
    for number, name in enumerate(absent):
        service.send(model.request(number))
        service.send(model.request(100 + number, model=name))
    service.send(model.request(200, model=random_text(0) * 40))
    service.replies(10)
    stop(worker)
    service.tables["limits"]["outage_grace"] = "1s"
    service.write_config()
    service.start()
    wait_for(lambda: 200 in ids(service.replies()))
    answered = ids(service.replies())
    assert (answered[:40], len(answered)) == (list(range(40)), len(set(answered)))


def random_text(seed):
    return random.Random(seed).randbytes(90).hex()


def test_brokers_that_all_move_are_followed_and_a_refused_commit_is_no_progress(deploy, models, tmp_path):
    model, _ = models
    cluster = Kafka(tmp_path, properties=QUICK_GROUPS)
    (node,) = cluster.nodes
    listeners = node.properties["listeners"]
    node.properties["listener.security.protocol.map"] = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,MOVING:PLAINTEXT"

    def move():
        front.target_port = free_port()
        node.properties["listeners"] = f"{listeners},MOVING://{HOST}:{front.target_port}"
        node.stop()
        cluster.start()

    with Proxy() as front, ExitStack() as ending:
        ending.callback(cluster.kill)
        move()
        services = [
            deploy(cluster, kafka={"bootstrap_servers": front.url, "delivery": delivery}, models={model.name: {}})
            for delivery in ("at_least_once", "exactly_once")
        ]
        workers = [service.start() for service in services]
        for service in services:
            service.ask(model.request(1))
            wait_for(lambda service=service: service.committed() == {0: 1})
        move()
        for service, worker in zip(services, workers, strict=True):
            put(service, service.requests, [msgpack.packb(model.request(2))])
            assert results(service.replies(2)) == [1, 2]
            assert count(worker, "rewinds") > 0
            stop(worker)

        node.properties["offset.metadata.max.bytes"] = "40"
        move()
        replay = ["replay", "--output", "-"]
        assert "offset.metadata.max.bytes" in run_apart(services[0], *replay, status=1).stderr


def test_topics_that_are_created_again_on_another_leader_are_still_used(deploy, models, tmp_path):
    """Their leaders' epochs are then below those that the worker's clients have seen."""
    model, _ = models
    with Kafka(tmp_path, brokers=2, properties=QUICK_GROUPS) as cluster:
        service = deploy(cluster, models={model.name: {}})
        admin, own = AdminClient({"bootstrap.servers": cluster.bootstrap_servers}), f"{service.replies_topic}.own"

        def create(topic, replicas):
            admin.create_topics([NewTopic(topic, 1, replica_assignment=[replicas])])[topic].result()

        def leader(topic):
            partitions = AdminClient({"bootstrap.servers": cluster.bootstrap_servers}).list_topics().topics.get(topic)
            return partitions and partitions.partitions and partitions.partitions[0].leader

        def ask(number):
            put(service, service.requests, [msgpack.packb(model.request(number, reply_to=own))])
            with closing(TopicReader(cluster.bootstrap_servers, own, 1)) as reader:
                wait_for(lambda: number in ids(reader.poll()))

        def move(topic, broker):
            service.admin.alter_partition_reassignments({TopicPartition(topic, 0): [broker]})
            wait_for(lambda: leader(topic) == broker)

        create(own, [1])
        for topic in own, service.requests:
            move(topic, 1)
            move(topic, 2)
        worker = service.start()
        ask(1)
        for number, topic in enumerate([own, service.requests], 2):
            admin.delete_topics([topic])[topic].result()
            create(topic, [1])
            wait_for(lambda topic=topic: leader(topic) == 1)
            ask(number)
        assert count(worker, "rewinds") == 0
        stop(worker)
