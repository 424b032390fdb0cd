"""A setting that would do nothing is an error."""

import pytest

from inferstream import Client
from inferstream.config.loading import load_config
from inferstream.errors import SetupError
from tests.codecs.kit import codec_for, write_tokenizer
from tests.formats.kit import make_source

PIXELS, STRETCH = "x FP32 3 8 8", {"image": {"resize": "stretch"}}


@pytest.fixture
def load(tmp_path):
    def load(text="", **variables):
        (tmp_path / "inferstream.toml").write_text(text)
        return load_config(tmp_path / "inferstream.toml", variables)

    return load


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("INFERSTREAM_KAFKA_DELIVERY", "INFERSTREAM_KAFKA__DELIVERY"),
        ("INFERSTREAM_KAFKA_BOOTSTRAP_SERVERS", "INFERSTREAM_KAFKA__BOOTSTRAP_SERVERS"),
        ("INFERSTREAM_KAFKA_SASL_PASSWORD_FILE", "INFERSTREAM_KAFKA__SASL__PASSWORD__FILE"),
        ("INFERSTREAM_KAFKA_OPTIONS_LINGER_MS", "INFERSTREAM_KAFKA__OPTIONS__LINGER_MS"),
        ("INFERSTREAM_SCHEMA_REGISTRY_URL", "INFERSTREAM_SCHEMA_REGISTRY__URL"),
        ("INFERSTREAM_MODELS_RES_NET_MAX_TOKENS", "INFERSTREAM_MODELS__RES_NET__MAX_TOKENS"),
        ("INFERSTREAM_WEB_PORT", "INFERSTREAM_WEB__PORT"),
        ("inferstream.kafka.delivery", "INFERSTREAM_KAFKA__DELIVERY"),
        ("inferstream_kafka__delivery", "INFERSTREAM_KAFKA__DELIVERY"),
    ],
)
def test_a_variable_that_spells_a_key_wrongly_stops_the_start(load, variable, meant):
    with pytest.raises(SetupError, match=f"{variable} .* {meant}$") as raised:
        load(**{variable: "hush-hush"})
    assert "hush" not in str(raised.value)


def test_variables_of_kubernetes_and_those_that_hold_a_named_secret_pass(load):
    services = {
        f"INFERSTREAM_{service}_{name}": value
        for service in ("WEB", "TRITON", "MODELS_FRAUD", "TRITON_HEADERS")
        for name, value in {
            "PORT": "tcp://10.0.0.1:80",
            "SERVICE_HOST": "10.0.0.1",
            "SERVICE_PORT_HTTP": "80",
            "PORT_80_TCP_PORT": "80",
        }.items()
    }
    own = {"INFERSTREAM_WEB_TOKEN": "t", "INFERSTREAM_LOG_LEVEL": "debug", "INFERSTREAM_KAFKA_PASSWORD": "p"}
    config = load('web.token = { env = "INFERSTREAM_WEB_TOKEN" }', **services, **own)
    assert (config.web.token, config.web.port) == ("t", None)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('store = { url = "./store", endpoint = "http://127.0.0.1:1" }', "endpoint"),
        ('store = { endpoint = "http://127.0.0.1:1" }', "endpoint"),
        ('store = { wait = "9s" }', "wait"),
        ('store = { image_timeout = "1s" }', "image_timeout"),
        ('store = { image_size = "1MiB" }', "image_size"),
        (f'web.aliases = {{ 0x{"0" * 40} = "m" }}', "aliases"),
        ('web.wait = "1s"', "wait"),
    ],
)
def test_a_key_without_the_one_that_it_serves(load, text, key):
    with pytest.raises(SetupError, match=f"`{key}`"):
        load(text)


def test_a_registrys_password_needs_a_username():
    with pytest.raises(SetupError, match="`username`"):
        make_source({"schema_registry": {"url": "http://127.0.0.1:1", "password": "p"}}, value="avro")


@pytest.mark.parametrize(
    ("model", "table", "key"),
    [
        (f"{PIXELS} -> y FP32 4", {"task": "classification", "max_tokens": 8} | STRETCH, "max_tokens"),
        (f"{PIXELS} -> y FP32 4", {"task": "embedding", "max_tokens": 8} | STRETCH, "max_tokens"),
        ("x BYTES 1 -> y FP32 4", {"task": "embedding", "max_tokens": 8}, "max_tokens"),
        (f"{PIXELS} -> y FP32 4", {"task": "embedding", "pooling": "cls"} | STRETCH, "pooling"),
        (f"{PIXELS} -> y FP32 84 8400", {"task": "detection", "head": "yolo", "activation": "none"}, "activation"),
        ("x BYTES 1 -> y FP32 4", {"task": "ocr", "blank": "first"}, "blank"),
        ("x BYTES 1 -> y FP32 4", {"task": "keypoint", "keypoint_values": 2}, "keypoint_values"),
    ],
)
def test_a_key_that_the_model_has_no_use_for(model, table, key):
    with pytest.raises(SetupError, match=f"^{key}: "):
        codec_for(model, **table)


def test_pooling_needs_a_vector_for_each_token(tmp_path):
    table = {"tokenizer": str(write_tokenizer(tmp_path)), "max_tokens": 8, "normalize": False, "pooling": "max"}
    with pytest.raises(SetupError, match=r"^pooling: "):
        codec_for("input_ids INT64 -1 -> sentence_embedding FP32 4", task="embedding", **table)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"bootstrap_servers": "127.0.0.1:1", "token": "t"}, "token"),
        ({"url": "http://127.0.0.1:1", "bootstrap_servers": "127.0.0.1:1"}, "bootstrap_servers"),
        ({"url": "http://127.0.0.1:1", "requests": "in"}, "requests"),
    ],
)
def test_a_clients_argument_for_the_other_transport(settings, name):
    with pytest.raises(SetupError, match=f"`{name}`"):
        Client(**settings)
