"""One set of settings reaches each kind of listener through both libraries, and a refusal is told from an outage."""

import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient
from kafka import KafkaAdminClient
from kafka.errors import KafkaError as KafkaPythonError

from inferstream.config.connection_errors import why_kafka_fails
from inferstream.config.kafka import KafkaConfig
from inferstream.config.loading import parse
from inferstream.config.oauth import Tokens
from inferstream.errors import SetupError
from inferstream.formats.base import Replies, Reply
from inferstream.local.process import HOST
from inferstream.streams.clients import client_options, note_accepted, result_of
from inferstream.streams.delivery import Delivery, Rewind
from tests.docs import blocks
from tests.harness import wait_for
from tests.security.kit import KEY_PASSWORD, PASSWORD, token

WRONG = "not-the-password"


def as_amazon_does():
    return token(), int(time.time() + 900) * 1000


def expired():
    return token(seconds=-100)


def login(mechanism, password=PASSWORD):
    return {"mechanism": mechanism, "username": "admin", "password": password}


def oauth(function):
    return {"mechanism": "OAUTHBEARER", "token_provider": f"{__file__}:{function}"}


CA = {"ca": "ca.pem"}
CLIENT = {**CA, "certificate": "client.pem"}


@pytest.fixture
def settings(cluster, certificates):
    def make(listener, host=HOST, **table):
        table = {"bootstrap_servers": f"{host}:{cluster.ports[listener]}", **table}
        return parse(table, KafkaConfig, certificates.folder, "kafka")

    return make


def ask_confluent(kafka, seconds=20):
    admin = AdminClient(client_options(kafka, {}))
    return result_of(admin, admin.describe_cluster(request_timeout=seconds)).cluster_id


def ask_kafka_python(kafka, seconds=20):
    with closing(KafkaAdminClient(**kafka.kafka_python_options(), bootstrap_timeout_ms=seconds * 1000)) as admin:
        return admin.describe_cluster()["cluster_id"]


@pytest.mark.parametrize(
    ("listener", "table"),
    [
        ("TLS", {"tls": CA}),
        ("TLS", {"tls": {**CA, "verify_hostname": False}, "host": "localhost"}),
        ("MUTUAL", {"tls": {**CLIENT, "key": "client.key"}}),
        ("MUTUAL", {"tls": {**CLIENT, "key": "client.locked", "key_password": KEY_PASSWORD}}),
        ("MUTUAL", {"tls": {**CA, "certificate": "client.both"}}),
        ("SASL", {"tls": CA, "sasl": login("PLAIN")}),
        ("SASL", {"tls": CA, "sasl": login("SCRAM-SHA-256")}),
        ("SASL", {"tls": CA, "sasl": login("scram-sha-512"), "options": {"client.id": "x", "linger.ms": 2}}),
        ("SASL", {"tls": CA, "sasl": oauth("as_amazon_does")}),
        ("BARE", {"tls": False, "sasl": login("PLAIN")}),
    ],
)
def test_both_libraries_connect(cluster, settings, listener, table):
    kafka = settings(listener, **table)
    assert ask_confluent(kafka) == ask_kafka_python(kafka) == cluster.admin.describe_cluster().result().cluster_id


@pytest.mark.parametrize(
    ("listener", "table", "remedy"),
    [
        ("TLS", {"tls": True}, "kafka.tls.ca"),
        ("TLS", {"tls": {"ca": "other-ca.pem"}}, "kafka.tls.ca"),
        ("TLS", {"tls": CA, "host": "localhost"}, "a host name that it bears"),
        ("SASL", {"sasl": login("PLAIN")}, "kafka.tls.ca"),  # TLS is on, although nothing asks for it
        ("MUTUAL", {"tls": CA}, "`certificate` and `key`"),
        ("MUTUAL", {"tls": {**CA, "certificate": "stranger.both"}}, "`certificate` and `key`"),
        ("SASL", {"tls": CA, "sasl": login("PLAIN", WRONG)}, "`username` and `password`"),
        ("SASL", {"tls": CA, "sasl": login("SCRAM-SHA-512", WRONG)}, "`username` and `password`"),
        ("SASL", {"tls": CA, "sasl": oauth("expired")}, "token_provider"),
        ("BARE", {"tls": False, "sasl": login("SCRAM-SHA-256")}, "kafka.sasl.mechanism"),
    ],
)
def test_a_refusal_is_one_line_with_its_remedy(settings, listener, table, remedy):
    kafka = settings(listener, **table)
    with pytest.raises(SetupError) as refusal:
        ask_confluent(kafka)
    with pytest.raises(KafkaPythonError) as failure:
        ask_kafka_python(kafka, 0.05)  # It tries again until time is up.
    for message in str(refusal.value), why_kafka_fails(kafka, failure.value):
        assert remedy in message
        assert not any(text in message for text in ("\n", WRONG, PASSWORD))


@pytest.mark.parametrize(
    ("listener", "table", "remedy"),
    [
        ("TLS", {}, "set `tls = true`"),
        ("BARE", {"sasl": login("PLAIN")}, "set `tls = false`"),
        ("SASL", {"tls": CA}, "add [kafka.sasl]"),
        ("TLS", {"tls": CA, "sasl": login("PLAIN")}, "that this listener uses SASL"),
    ],
)
def test_the_wrong_kind_of_listener_is_named(settings, listener, table, remedy):
    assert remedy in why_kafka_fails(settings(listener, **table))


def test_what_a_hasty_renewal_of_a_login_is_told_is_no_refusal(settings):
    """A listener without SASL gives the same answer, and gives it every time."""
    with pytest.raises(KafkaException, match="TIMED_OUT"):
        ask_confluent(settings("TLS", tls=CA, sasl=login("PLAIN")), 0.5)


@pytest.mark.parametrize(
    ("tls", "complaint"),
    [
        ({"ca": "absent.pem"}, "kafka.tls.ca: cannot read"),
        ({"ca": "client.key"}, "kafka.tls.ca: .* holds no certificate"),
        ({**CLIENT, "key": "stranger.key"}, "belong together"),
        ({**CLIENT, "key": "client.locked"}, "must be unencrypted"),
        ({**CLIENT, "key": "client.locked", "key_password": WRONG}, "key_password"),
    ],
)
def test_unusable_files_are_named_before_connecting(certificates, tls, complaint):
    kafka = parse({"tls": tls}, KafkaConfig, certificates.folder)
    for options in kafka.confluent_options, kafka.kafka_python_options:
        with pytest.raises(SetupError, match=complaint):
            options()


class Flaky:
    """Passes on to a broker, but breaks each of the first `breaks` connections, one message later than the last."""

    def __init__(self, port, breaks):
        self._target, self._breaks, self.broken = port, breaks, 0
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, broker = self._listener.accept()[0], socket.create_connection((HOST, self._target))
                allowed = self.broken if self.broken < self._breaks else -1
                self.broken += allowed >= 0
                threading.Thread(target=self._pump, args=(client, broker, allowed), daemon=True).start()
                threading.Thread(target=self._pump, args=(broker, client, -1), daemon=True).start()

    def _pump(self, source, sink, allowed):
        with source, suppress(OSError):
            while (data := source.recv(65536)) and allowed:
                sink.sendall(data)
                allowed -= 1
            sink.shutdown(socket.SHUT_RDWR)


def test_a_connection_that_breaks_at_any_step_of_a_handshake_is_tried_again(cluster, certificates):
    with closing(Flaky(cluster.ports["SASL"], breaks=8)) as flaky:
        table = cluster.login("admin") | {"bootstrap_servers": f"{HOST}:{flaky.port}"}
        options = client_options(parse(table, KafkaConfig, certificates.folder), {"reconnect.backoff.max.ms": 100})
        errors, judge = [], options["error_cb"]
        admin = AdminClient(options | {"error_cb": lambda error: (errors.append(error), judge(error))})
        assert result_of(admin, admin.describe_cluster(request_timeout=20)).nodes
    states = " ".join(error.str() for error in errors)
    assert all(state in states for state in ("SSL_HANDSHAKE", "SASL")), states


@pytest.mark.parametrize(("command", "status"), [("main(['schema'], standalone_mode=False)", 3), ("", -signal.SIGABRT)])
def test_only_our_own_command_skips_the_exit_handlers_that_free_openssl(command, status):
    program = f"""
import contextlib, ctypes, io
from inferstream.cli import main
from inferstream.config.kafka import KafkaConfig
from inferstream.streams.clients import client_options
with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
    {command or "pass"}
client_options(KafkaConfig(tls=True), {{}})
libc = ctypes.CDLL(None)
libc.on_exit(libc.abort, None)  # stands for OpenSSL's, which crashes only now and then, or for a host's own
print("unflushed", end="")
raise SystemExit(3)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (result.returncode, result.stdout) == (status, b"unflushed")


def test_a_good_login_is_given_up_only_if_a_broker_keeps_refusing_it(monkeypatch):
    kafka = parse({"bootstrap_servers": "never.used:1", "sasl": login("PLAIN")}, KafkaConfig, Path())
    on_error = client_options(kafka, {})["error_cb"]

    def refuse(second, words="Too many connects"):
        monkeypatch.setattr(time, "monotonic", lambda: second)
        text = f"sasl_ssl://never.used:1/1: SASL authentication error: {words} (after 5ms in state AUTH_REQ)"
        on_error(KafkaError(KafkaError._AUTHENTICATION, text))

    note_accepted(kafka)
    for second in range(0, 300, 30):
        refuse(second, "Cannot change principals during re-authentication")
    for second in 300, 400, 430:
        refuse(second)
    with pytest.raises(SetupError, match="refused the login"):
        refuse(460)


def test_a_producer_id_that_is_refused_is_named(cluster, certificates):
    delivery = Delivery(parse(cluster.login("guest"), KafkaConfig, certificates.folder), 2**20)

    def send():
        with suppress(Rewind):
            delivery.send(Replies.of(Reply("any", b"reply", None, -1, None)), delivery.fail)
            delivery.flush()

    with pytest.raises(SetupError, match="IdempotentWrite"):
        wait_for(send, 20)


def test_a_token_is_renewed_halfway_and_outlasts_its_provider(tmp_path, monkeypatch):
    source = tmp_path / "token"
    (tmp_path / "provider.py").write_text(
        f"import time\ndef get(): return open({str(source)!r}).read(), time.time() + 100"
    )
    tokens, began = Tokens(f"{tmp_path}/provider.py:get"), time.time()

    def token_after(seconds):
        monkeypatch.setattr(time, "time", lambda: began + seconds)
        return tokens.token()

    source.write_text("first")
    assert token_after(0) == "first"
    source.write_text("second")
    assert [token_after(49), token_after(51)] == ["first", "second"]
    source.unlink()
    assert token_after(150) == "second"
    with pytest.raises(SetupError, match=r"token_provider: .* raised FileNotFoundError"):
        token_after(152)


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("", "has no .get."),
        ("def get(): return {'access_token': 'hush-hush'}", "must return a token"),
        ("def get(): return 'hush-hush', 3600", "not a duration"),
        ("def get(): return 'Bearer hush-hush'", "with spaces"),
    ],
)
def test_a_wrong_token_provider_is_named_but_not_its_token(tmp_path, code, complaint):
    (tmp_path / "provider.py").write_text(code)
    kafka = parse({"sasl": {"mechanism": "OAUTHBEARER", "token_provider": "./provider.py:get"}}, KafkaConfig, tmp_path)
    with pytest.raises(SetupError, match=complaint) as caught:
        kafka.confluent_options()
    assert "hush" not in str(caught.value)


def test_the_token_provider_in_the_manual(tmp_path, monkeypatch):
    def authority(url, auth, data):
        assert (auth, data) == (("id", "secret"), {"grant_type": "client_credentials"})
        return httpx.Response(
            200, json={"access_token": "a.b.c", "expires_in": 600}, request=httpx.Request("POST", url)
        )

    monkeypatch.setattr("httpx.post", authority)
    for name, value in {"CLIENT_ID": "id", "CLIENT_SECRET": "secret", "TOKEN_URL": "/token"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "tokens.py").write_text(blocks("security.md", "python")[0])
    given = Tokens(f"{tmp_path}/tokens.py:get").current()
    assert (given.value, given.expires_at) == ("a.b.c", pytest.approx(time.time() + 600, abs=60))
