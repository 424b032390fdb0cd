"""Reply topics that are small, change, vanish or refuse a reply, in both delivery modes."""

import re

import pytest
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from tests.harness import wait_for
from tests.worker.steerable import results

PICKY = {"max.message.bytes": "5000000", "segment.bytes": "1048576"}
"""A topic that refuses a record of over 1 MiB, although its limit says otherwise."""
BULK = [("bulk", bytes(1_500_000))]


def alter(service, topic, name, value):
    admin = AdminClient({"bootstrap.servers": service.bootstrap_servers})
    entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    admin.incremental_alter_configs([resource])[resource].result()
    wait_for(lambda: admin.describe_configs([resource])[resource].result()[name].value == value)


def recreate(service, topic, partitions=1, config=None):
    service.admin.delete_topics([topic])
    wait_for(lambda: topic not in service.admin.list_topics())
    service.create_topic(topic, partitions, config)


def count(worker, metric):
    return float(re.search(rf"^inferstream_{metric}_total (\S+)", worker.get("/metrics")[1], re.MULTILINE)[1])


@pytest.fixture(scope="module", params=["at_least_once", "exactly_once"])
def service(request, deploy_for_module, _steerables):
    service = deploy_for_module(kafka={"delivery": request.param}, models={_steerables[0].name: {}})
    alter(service, service.requests, "max.message.bytes", "5000000")
    service.model, service.worker = _steerables[0], service.start()
    return service


def used_topic(service, name, config=None):
    """One that the worker knows already, with one reply in it."""
    topic = service.create_topic(f"{service.replies_topic}.{name}", config=config)
    service.send(service.model.request(0, reply_to=topic))
    service.read(topic, 1)
    return topic


def test_a_topic_that_takes_no_record_fails_only_its_own_requests(service):
    topic = service.create_topic(f"{service.replies_topic}.closed", config={"max.message.bytes": "1"})
    refused, other = service.ask_all([service.model.request(1, reply_to=topic), service.model.request(2)])
    assert (refused["error"]["code"], results([other])) == ("reply_topic_refused", [2])
    assert "at most 1" in refused["error"]["message"]


def test_a_small_topic_gets_all_its_replies_and_leaves_the_producer_as_it_was(service):
    before = count(service.worker, "rewinds")
    topic = service.create_topic(f"{service.replies_topic}.small", config={"max.message.bytes": "700"})
    for number in range(300):
        service.send(service.model.request(number, reply_to=topic), key=b"k")
    assert [reply["id"] for reply in service.read(topic, 300)] == list(range(300))
    assert count(service.worker, "rewinds") == before


@pytest.mark.parametrize(("setting", "value"), [("cleanup.policy", "compact"), ("max.message.bytes", "400")])
def test_a_topic_whose_settings_change_gets_every_reply_once(service, setting, value):
    topic = used_topic(service, setting)
    alter(service, topic, setting, value)
    for number in range(1, 101):
        service.send(service.model.request(number, reply_to=topic), key=None if number == 50 else b"%d" % number)
    service.read(topic, 101)
    assert results(service.read(topic)) == list(range(101))


def test_a_reply_that_the_broker_always_refuses_fails_alone(service):
    topic = used_topic(service, "picky", PICKY)
    for number in range(1, 21):
        service.send(service.model.request(number, reply_to=topic), headers=BULK if number == 10 else None)
    replies = {reply["id"]: reply for reply in service.read(topic, 21)}
    assert replies.pop(10)["error"]["code"] == "too_large"
    assert (len(results(replies.values())), len(service.read(topic))) == (20, 21)


def test_a_topic_that_refuses_every_reply_holds_up_no_other(service):
    if service.tables["kafka"]["delivery"] == "exactly_once":
        pytest.skip("this topic would refuse the broker's own transaction markers too")
    topic = used_topic(service, "late")
    for setting in "message.timestamp.before.max.ms", "message.timestamp.after.max.ms":
        alter(service, topic, setting, "0")  # Only a record that is stamped in the broker's own millisecond passes.
    before = len(service.replies())
    for number in range(1, 201):
        service.send(service.model.request(number, **({"reply_to": topic} if number % 2 else {})))
    service.producer.flush()
    wait_for(lambda: len(service.replies()) + len(service.read(topic)) >= before + 201)
    replies = service.replies()[before:] + service.read(topic)
    assert sorted(reply["id"] for reply in replies) == list(range(201))
    assert results([reply for reply in replies if reply["id"] % 2 == 0]) == list(range(0, 201, 2))


def test_the_configured_topic_may_be_created_again_and_refuse_a_reply(service):
    wait_for(lambda: service.committed()[0] >= len(service.read(service.requests)))
    recreate(service, service.replies_topic, config=PICKY)
    before = count(service.worker, "rewinds")
    assert results(service.ask_all([service.model.request(number) for number in range(5)])) == list(range(5))
    wait_for(lambda: service.committed()[0] >= len(service.read(service.requests)))
    assert service.ask(service.model.request(5), headers=BULK)["error"]["code"] == "too_large"
    assert results([service.ask(service.model.request(6))]) == [6]
    assert 0 < count(service.worker, "rewinds") - before < 5


def test_replies_wait_for_a_configured_topic_that_has_been_deleted(service):
    service.admin.delete_topics([service.replies_topic])
    service.send(service.model.request(77))
    wait_for(lambda: "replies wait for it to be created again" in service.worker.output())
    service.create_topic(service.replies_topic)
    wait_for(lambda: 77 in [reply["id"] for reply in service.replies()])
