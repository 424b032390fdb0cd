"""Reading the configuration, and what the worker does with a wrong one."""

import pytest

from inferstream.config.loading import load_config
from inferstream.errors import SetupError
from inferstream.streams.clients import client_options, consumer_options
from tests.harness import load_model, wait_for

SECRET = "hush-hush-hush"
LOGIN = '[kafka.sasl]\nmechanism = "PLAIN"\nusername = "u"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, **variables):
        (tmp_path / "inferstream.toml").write_bytes(text.encode())
        return load_config(tmp_path / "inferstream.toml", variables)

    return load


def test_units_paths_and_single_values_in_a_file_from_windows(load, tmp_path):
    text = """\ufeff
        kafka = { bootstrap_servers = "a:1, b:2", delivery = "EXACTLY_ONCE", tls = { ca = "certs/ca.pem" } }
        limits = { memory = "1.5 GiB", record = "2mb", drain = "500ms" }
    """
    config = load(text.replace("\n", "\r\n"))
    assert (config.limits.memory, config.limits.record, config.limits.drain) == (3 * 2**29, 2_000_000, 0.5)
    assert config.kafka.servers == ["a:1", "b:2"]
    assert config.kafka.delivery == "exactly_once"
    assert config.kafka.tls.ca == tmp_path / "certs/ca.pem"


def test_variables_override_keys_of_every_kind(load):
    config = load(
        '[kafka]\ngroup = "file"\noptions = { linger.ms = 1 }\n[models."Res-Net.50"]',
        INFERSTREAM_KAFKA__GROUP="007",
        INFERSTREAM_KAFKA__TLS="True",
        INFERSTREAM_KAFKA__OPTIONS__LINGER_MS="20",
        INFERSTREAM_TRITON__URL="a:1, b:2",
        INFERSTREAM_TOPICS__REQUESTS='["x", "y"]',
        INFERSTREAM_LIMITS__MEMORY="64MiB",
        INFERSTREAM_MODELS__RES_NET_50__VERSION="3",
        INFERSTREAM_MODELS__RES_NET_50__PARAMS="{ top_k = 5 }",
        INFERSTREAM_WEB__TOKEN="[123]",
        INFERSTREAM_PORT="tcp://a-service-of-kubernetes",
    )
    assert (config.kafka.group, config.kafka.tls, config.kafka.options) == ("007", True, {"linger.ms": 20})
    assert (config.triton.url, config.topics.requests) == (["a:1", "b:2"], ["x", "y"])
    assert (config.limits.memory, config.web.token) == (2**26, "[123]")
    assert (config.models["Res-Net.50"].version, config.models["Res-Net.50"].params) == (3, {"top_k": 5})


@pytest.mark.parametrize(
    ("line", "variables"),
    [
        ('password = { env = "P" }', {"P": SECRET}),
        ('password = { file = "secret" }', {}),
        ("", {"INFERSTREAM_KAFKA__SASL__PASSWORD": SECRET}),
        ('password = { env = "UNSET" }', {"INFERSTREAM_KAFKA__SASL__PASSWORD__FILE": "secret"}),
    ],
)
def test_a_secret_comes_from_a_variable_or_a_file(load, tmp_path, line, variables):
    (tmp_path / "secret").write_bytes(f"\ufeff{SECRET}\r\n".encode())
    assert load(LOGIN + line, **variables).kafka.confluent_options()["sasl.password"] == SECRET


def test_no_repr_shows_a_secret(load):
    text = f"""
        kafka.sasl = {{ mechanism = "PLAIN", username = "u", password = "{SECRET}" }}
        kafka.options = {{ "ssl.providers.secret" = "{SECRET}" }}
        triton.headers = {{ authorization = {{ env = "P" }} }}
    """
    config = load(text, P=SECRET)
    assert config.triton.headers == {"authorization": SECRET}
    assert SECRET not in repr([config, config.kafka.confluent_options(), config.kafka.kafka_python_options()])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[kafka", r"is not TOML.*"),
        ("a = " + "[" * 5000, "is not TOML"),
        ('[kafka]\ngruop = "g"', "kafka: unknown key 'gruop'; the nearest known one is 'group'"),
        ("[model.fraud]", "unknown key 'model'; the nearest known one is 'models'"),
        ('kafka.delivery = "once"', "kafka.delivery: expected one of 'at_least_once', 'exactly_once'"),
        ("limits.memory = 512", 'limits.memory: expected a number with a unit .* "256MiB"'),
        ("models.m.version = -1", "models.m.version: Expected `int` >= 0"),
        ("kafka.bootstrap_servers = []", "kafka.bootstrap_servers"),
        (f'kafka.bootstrap_servers = "sasl_ssl://u:{SECRET}@b:9092"', "`bootstrap_servers` takes host:port"),
        ('triton.url = "http://triton:8000"', "`url` takes the gRPC port"),
        (f'triton = {{ url = "far:8001", headers = {{ key = "{SECRET}" }} }}', "unencrypted; set `tls = true`"),
        (f'triton.headers.key = "{SECRET}\\nother: x"', "`headers.key` must be one line"),
        ('triton.tls.key = "k"', "triton.tls: .* set `certificate` too"),
        (LOGIN, "kafka.sasl: PLAIN needs `password`"),
        (f'{LOGIN}password = ["{SECRET}"]', "kafka.sasl.password: Expected `str`"),
        (LOGIN + 'password = { env = "UNSET" }', "kafka.sasl.password: the environment variable UNSET is not set"),
        (LOGIN + 'password = { file = "~nobody-at-all/x" }', "kafka.sasl.password: cannot read"),
        (f'{LOGIN}password = {{ text = "{SECRET}" }}', "kafka.sasl.password: expected"),
        ("kafka.options.acks = 1", "may not set acks: an offset may be committed only"),
        ('kafka.options."topic.request.required.acks" = 0', "may not set topic.request.required.acks"),
        ("kafka.options.enable.auto.commit = true", "may not set enable.auto.commit"),
        ('kafka.options.isolation_level = "read_uncommitted"', "aborted requests"),
        ('kafka.options."queued.max.messages.kbytes" = 1000000', "limits.memory"),
        ('kafka.options."enable.ssl.certificate.verification" = false', "use `kafka.tls`"),
        (f'kafka.options."sasl.password" = "{SECRET}"', "`kafka.sasl`"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_one_line_that_names_its_key(load, text, complaint):
    with pytest.raises(SetupError, match=complaint) as caught:
        load(text)
    assert "\n" not in str(caught.value)
    assert SECRET not in str(caught.value)


def test_a_wrong_variable_is_told_from_a_wrong_file(load):
    with pytest.raises(SetupError, match=r"web.port \(set by an environment variable\)"):
        load("", INFERSTREAM_WEB__PORT="many")


def test_tuning_wins_over_our_defaults_in_both_libraries(load):
    kafka = load('[kafka.options]\nacks = "all"\nfetch.wait.max.ms = 7\n"reconnect.backoff.max.ms" = 5000').kafka
    options = consumer_options(kafka, {"fetch.wait.max.ms": 200})
    assert (options["fetch.wait.max.ms"], options["reconnect.backoff.max.ms"]) == (7, 5000)
    assert kafka.kafka_python_options()["reconnect_backoff_max_ms"] == 5000


@pytest.mark.parametrize("option", ['"lingre.ms" = 5', '"compression.type" = "zip"', '"linger.ms" = 20_000'])
def test_an_option_that_librdkafka_would_not_take_is_a_mistake(load, option):
    with pytest.raises(SetupError, match=r"kafka.options: .*(ling|compression)"):
        client_options(load(f"[kafka.options]\n{option}").kafka, {"message.timeout.ms": 10_000})


def test_the_worker_stops_at_a_mistake_and_creates_topics_if_told_to(deploy, triton):
    load_model(triton, "configured", {"x": ("FP32", [1])}, {"y": ("FP32", [1])}, 'return {"y": inputs["x"]}')
    service = deploy(models={"configured": {}})
    topics = [service.requests, service.replies_topic, service.dead_topic] = [f"{service.name}.{n}" for n in "abc"]
    service.tables["topics"] |= {"requests": topics[:1], "replies": topics[1], "dead_letters": topics[2]}
    service.write_config()
    mistakes = {
        f"do not exist: {', '.join(topics)}; create them, or set `create = true` under [topics]": {},
        "models.configured.task: unknown task 'clasification'; the nearest known one is 'classification'": {
            "INFERSTREAM_MODELS__CONFIGURED__TASK": "clasification"
        },
    }
    workers = {text: service.start(ready=False, environment=variables) for text, variables in mistakes.items()}
    for text, worker in workers.items():
        assert worker.wait_exit() == 1
        (line,) = worker.output().splitlines()
        assert text in line
    assert not set(topics) & set(service.admin.list_topics())

    service.start(environment={"INFERSTREAM_TOPICS__CREATE": "true", "INFERSTREAM_TOPICS__PARTITIONS": "2"})
    assert [len(topic["partitions"]) for topic in service.admin.describe_topics(topics)] == [2, 2, 2]
    for partition in 0, 1:
        service.send({"model": "absent"}, partition=partition)
    service.producer.flush()
    wait_for(lambda: service.committed() == {0: 1, 1: 1})
