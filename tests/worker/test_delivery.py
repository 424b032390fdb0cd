"""Stops, crashes and rebalances, in both delivery modes."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import confluent_kafka
import msgpack
import pytest
from confluent_kafka import Consumer, Producer
from kafka import KafkaProducer, OffsetAndMetadata, TopicPartition

from inferstream.config.kafka import KafkaConfig
from inferstream.streams.delivery import ExactlyOnce, Rewind
from tests.harness import wait_for
from tests.worker.steerable import results


def members(service):
    return len(service.admin.describe_groups([service.name])[service.name]["members"])


@pytest.mark.parametrize(("delivery", "protocol"), [("at_least_once", "classic"), ("exactly_once", "consumer")])
def test_handovers_repeat_no_reply_while_one_model_is_far_behind(deploy, models, delivery, protocol):
    slow, quick = models
    service = deploy(
        partitions=4,
        kafka={"delivery": delivery, "group_protocol": protocol},
        limits={"drain": "100ms"},
        models={slow.name: {}, quick.name: {}},
    )

    def send(numbers):
        for number in numbers:
            service.send((quick if number % 2 else slow).request(number), key=b"%d" % (number % 16))

    slow.set("stall")
    first = service.start()
    send(range(200))
    assert results(service.replies(100)) == list(range(1, 200, 2))
    second = service.start()
    wait_for(lambda: "Assigned" in second.output())
    send(range(200, 400))
    service.replies(200)
    first.send_signal()
    assert first.wait_exit() == 0
    assert max(service.committed().values()) < 16
    slow.clear("stall")
    service.replies(400)
    wait_for(lambda: sum(service.committed().values()) == 400)
    replies = service.replies()
    assert results(replies) == list(range(400))
    for key in {reply.key for reply in replies}:
        numbers = [reply["id"] for reply in replies if reply.key == key]
        assert numbers == sorted(numbers)


def test_a_slow_request_holds_up_only_its_own_key_and_survives_a_crash(deploy, models):
    _, model = models
    service = deploy(models={model.name: {}})
    model.set("stall-7")
    worker = service.start()
    service.send(model.request(7), key=b"a")
    wait_for(model.calls)
    for number, key in enumerate([b"a", b"b", None], 8):
        service.send(model.request(number), key=key)
    assert results(service.replies(2)) == [9, 10]
    time.sleep(3.5)  # Longer than the session timeout, and time for a commit.
    assert (service.committed(), members(service), worker.output().count("Assigned")) == ({0: 0}, 1, 1)
    worker.kill()
    model.clear("stall-7")
    service.start()
    assert [reply["id"] for reply in service.replies(4)[2:]] == [7, 8]


def test_sigterm_finishes_the_batch_under_way_and_commits_it(deploy, models):
    model, _ = models
    service = deploy(models={model.name: {}})
    model.set("stall")
    worker = service.start()
    service.send(model.request(1))
    wait_for(model.calls)
    worker.send_signal()
    time.sleep(0.3)
    model.clear("stall")
    assert worker.wait_exit() == 0
    assert (results(service.replies()), service.committed()) == ([1], {0: 1})


def test_a_frozen_worker_that_wakes_without_its_partitions_writes_nothing(deploy, models):
    model, _ = models
    service = deploy(kafka={"delivery": "exactly_once"}, models={model.name: {}})
    model.set("stall")
    zombie = service.start()
    for number in range(10):
        service.send(model.request(number))
    wait_for(model.calls)
    zombie.send_signal(signal.SIGSTOP)
    model.clear("stall")  # Its answers are waiting for it when it wakes.
    service.start()
    service.replies(10)
    zombie.send_signal(signal.SIGCONT)
    wait_for(lambda: "Going back to the last commit" in zombie.output() and members(service) == 2)
    service.send(model.request(10))
    service.replies(11)
    assert results(service.replies()) == list(range(11))


def test_logs_as_they_really_are(deploy, models):
    """Every compression, transactions, records removed by retention, and a partition added later."""
    model, _ = models
    service = deploy(models={model.name: {}})
    for number, compression in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        producer = KafkaProducer(bootstrap_servers=service.bootstrap_servers, compression_type=compression)
        producer.send(service.requests, msgpack.packb(model.request(number, meta="x" * 1000)))
        producer.close()
    transactions = Producer({"bootstrap.servers": service.bootstrap_servers, "transactional.id": service.name})
    transactions.init_transactions()

    def begin(number):
        transactions.begin_transaction()
        transactions.produce(service.requests, msgpack.packb(model.request(number)))
        transactions.flush()

    begin(100)
    transactions.abort_transaction()
    begin(4)
    transactions.commit_transaction()
    begin(101)
    worker = service.start()
    assert results(service.replies(5)) == list(range(5))
    transactions.abort_transaction()
    wait_for(lambda: service.committed() == {0: 10})  # past the last marker, so that the lag is 0
    worker.stop()

    for number in (102, 103, 5):
        service.send(model.request(number)).get()
    service.admin.delete_records({TopicPartition(service.requests, 0): 12})
    worker = service.start()
    service.replies(6)
    assert "REQUESTS WERE LOST: offsets 10 to 11" in worker.output()

    service.admin.create_partitions({service.requests: 2})
    producer = KafkaProducer(bootstrap_servers=service.bootstrap_servers)
    producer.send(service.requests, msgpack.packb(model.request(6)), partition=1)
    producer.close()
    service.replies(7)
    assert results(service.replies()) == list(range(7))


def test_a_topic_that_was_made_anew_is_read_from_its_start(deploy, models):
    model, _ = models
    service = deploy(models={model.name: {}})
    service.admin.alter_group_offsets(
        service.name, {TopicPartition(service.requests, 0): OffsetAndMetadata(50, "", -1)}
    )
    service.send(model.request(1)).get()
    worker = service.start()
    assert results(service.replies(1)) == [1]
    assert "recreated or cut back" in worker.output()


@contextmanager
def double_of_member(service):
    """Fences the group's only member, as one of its own requests does if an outage has delayed it."""

    def member():
        return service.admin.describe_groups([service.name])[service.name]["members"][0]

    first = member()
    settings = {"bootstrap.servers": service.bootstrap_servers, "partition.assignment.strategy": "cooperative-sticky"}
    settings |= {"group.id": service.name, "group.instance.id": first["group_instance_id"], "log_level": 0}
    # In a process of its own, since closing a consumer that has been fenced can hang.
    program = f"import confluent_kafka as k; c = k.Consumer({settings}); c.subscribe([{service.requests!r}]); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as double:
        try:
            wait_for(lambda: member()["member_id"] != first["member_id"])
            yield
        finally:
            double.kill()


def test_a_worker_that_is_fenced_as_it_stops_does_not_wait_for_a_commit_that_cannot_succeed(deploy, models):
    model, _ = models
    service = deploy(kafka={"session_timeout": "30s"}, models={model.name: {}})
    worker = service.start()
    service.ask(model.request(1))
    worker.send_signal(signal.SIGSTOP)
    with double_of_member(service):
        worker.send_signal()
        worker.send_signal(signal.SIGCONT)
        assert worker.wait_exit() == 0, worker.output()


def test_a_worker_that_its_group_fences_joins_again(deploy, models):
    model, _ = models
    service = deploy(models={model.name: {}})
    worker = service.start()
    with double_of_member(service):
        wait_for(lambda: "joining it again" in worker.output())
        assert results([service.ask(model.request(1))]) == [1]
    worker.stop()
    assert (worker.returncode, members(service)) == (0, 0)


HANGS_ONCE = """
import threading, confluent_kafka
class Producer(confluent_kafka.Producer):
    calls = iter([True, False])
    def send_offsets_to_transaction(self, *arguments):
        if not next(self.calls, True):
            threading.Event().wait()
        super().send_offsets_to_transaction(*arguments)
confluent_kafka.Producer = Producer
from inferstream.cli import main
main()
"""


def test_a_transaction_whose_offsets_hang_is_given_up(deploy, models):
    """librdkafka's call does so now and then, after the group's coordinator has been restarted."""
    model, _ = models
    service = deploy(kafka={"delivery": "exactly_once"}, models={model.name: {}})
    worker = service.start(program=("-c", HANGS_ONCE))
    for number in 1, 2:
        service.ask(model.request(number))
    worker.send_signal()
    assert (worker.wait_exit(), results(service.replies())) == (0, [1, 2])
    assert "did not take the transaction's offsets" in worker.output()


def test_a_fenced_producer_is_replaced(deploy, models):
    """As happens when a frozen worker's transaction times out."""
    model, _ = models
    service = deploy(kafka={"delivery": "exactly_once"}, models={model.name: {}})
    worker = service.start()
    service.ask(model.request(0))
    listings = [each for broker in service.admin.list_transactions().values() for each in broker]
    (name,) = [each.transactional_id for each in listings if each.transactional_id.startswith(service.name)]
    for number in (1, 2, 3):
        Producer({"bootstrap.servers": service.bootstrap_servers, "transactional.id": name}).init_transactions()
        service.ask(model.request(number))
    assert (results(service.replies()), worker.running) == ([0, 1, 2, 3], True)


@pytest.mark.parametrize("call", ["flush", "hurry"])
def test_a_producer_that_learns_of_its_fencing_and_of_failed_replies_at_once_can_be_replaced(deploy, call):
    service = deploy()
    name, topic = f"{service.name}-fenced", service.replies_topic
    delivery = ExactlyOnce(KafkaConfig(bootstrap_servers=[service.bootstrap_servers]), 2**20, name)
    Producer({"bootstrap.servers": service.bootstrap_servers, "transactional.id": name}).init_transactions()
    delivery.begin().produce(topic, b"lost")
    time.sleep(1.5)
    with pytest.raises(Rewind):
        getattr(delivery, call)()
    delivery.reset()
    delivery.begin().produce(topic, b'{"id": 1}')
    delivery.commit([], None, wait=True)
    assert [reply["id"] for reply in service.replies()] == [1]


def test_a_reply_for_a_partition_that_was_just_added_repeats_no_other(deploy, models):
    model, _ = models
    service = deploy(models={model.name: {}})
    worker = service.start()
    service.ask(model.request(0))
    service.admin.create_partitions({service.replies_topic: 6})
    lister = Producer({"bootstrap.servers": service.bootstrap_servers})
    wait_for(lambda: len(lister.list_topics(service.replies_topic).topics[service.replies_topic].partitions) == 6)
    time.sleep(0.2)
    service.send(model.request(1), headers=[("kafka_replyPartition", (5).to_bytes(4))])
    wait_for(lambda: watermark(service, 5) == 1)
    assert "Going back" not in worker.output()


def watermark(service, partition):
    with Consumer({"bootstrap.servers": service.bootstrap_servers, "group.id": "watcher"}) as consumer:
        return consumer.get_watermark_offsets(confluent_kafka.TopicPartition(service.replies_topic, partition))[1]
