"""A certificate authority, and one broker that has a listener for each way of connecting and enforces ACLs."""

import base64
import json
import time

import trustme
from click.testing import CliRunner
from confluent_kafka import admin as kafka_admin
from cryptography.hazmat.primitives import serialization

from inferstream.cli import main
from inferstream.local.kafka import Kafka
from inferstream.local.process import HOST, free_port
from tests.harness import wait_for

PASSWORD = "p4ss w0rd,=$é"
KEY_PASSWORD = "opens-the-key"
KEY_HEADER, TRITON_KEY = "triton-grpc-protocol-key", "opens-triton"
USERS = ("admin", "worker", "caller", "guest")
"""Only the first has rights of its own."""

_LOGIN = "org.apache.kafka.common.security"


class Certificates:
    """`ca.pem` signs `server.pem` and `client.pem`. `other-ca.pem` signs `stranger.pem`. Each has a `.key`."""

    def __init__(self, folder):
        self.folder = folder
        ca, other = trustme.CA(), trustme.CA()
        ca.cert_pem.write_to_path(self["ca.pem"])
        other.cert_pem.write_to_path(self["other-ca.pem"])
        self._write("server", ca.issue_cert(HOST))  # and not "localhost"
        self._write("client", ca.issue_cert("client.test", common_name="admin"))
        self._write("stranger", other.issue_cert("client.test", common_name="admin"))

    def __getitem__(self, name):
        return str(self.folder / name)

    def of(self, holder):
        return {"ca": self["ca.pem"], "certificate": self[f"{holder}.pem"], "key": self[f"{holder}.key"]}

    def for_triton(self):
        files = {"server-cert": "server.pem", "server-key": "server.key", "root-cert": "ca.pem"}
        return ["--grpc-use-ssl=true", *(f"--grpc-{option}={self[name]}" for option, name in files.items())]

    def _write(self, name, issued):
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        plain = key.private_bytes(*form, serialization.NoEncryption())
        locked = key.private_bytes(*form, serialization.BestAvailableEncryption(KEY_PASSWORD.encode()))
        certificate = issued.cert_chain_pems[0].bytes()
        for suffix, content in {
            "pem": certificate,
            "key": plain,
            "locked": locked,
            "both": plain + certificate,
        }.items():
            (self.folder / f"{name}.{suffix}").write_bytes(content)


def run(*arguments):
    """Runs a command in this process. A traceback would be an exception here."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def token(user="admin", seconds=3600):
    """An unsigned JWT, which Kafka's default validator takes."""
    parts = [{"alg": "none"}, {"sub": user, "iat": int(time.time()) - 1, "exp": time.time() + seconds}]
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


class SecuredKafka(Kafka):
    """`bootstrap_servers` is a listener without security, on which everything is allowed."""

    def __init__(self, folder, certificates):
        protocols = {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL", "BARE": "SASL_PLAINTEXT"}
        self.ports = {name: free_port() for name in protocols}
        listeners = {"PLAINTEXT": "$port", "CONTROLLER": "$controller_port", **self.ports}
        protocols |= {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"}
        users = " ".join(f'user_{user}="{PASSWORD}"' for user in USERS)
        logins = {
            "plain": f"plain.PlainLoginModule required {users}",
            "scram-sha-256": "scram.ScramLoginModule required",
            "scram-sha-512": "scram.ScramLoginModule required",
            "oauthbearer": 'oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker"',
        }
        properties = {
            "listeners": ",".join(f"{name}://{HOST}:{port}" for name, port in listeners.items()),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, kind in protocols.items()),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": certificates["server.both"],
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": certificates["ca.pem"],
            "listener.name.mutual.ssl.client.auth": "required",
            "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*/$1/",
            "listener.name.sasl.sasl.enabled.mechanisms": ",".join(logins).upper(),
            **{f"listener.name.sasl.{name}.sasl.jaas.config": f"{_LOGIN}.{login};" for name, login in logins.items()},
            "listener.name.bare.sasl.enabled.mechanisms": "PLAIN",
            "listener.name.bare.plain.sasl.jaas.config": f"{_LOGIN}.{logins['plain']};",
            "connection.failed.authentication.delay.ms": "0",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:admin",
        }
        super().__init__(folder, properties=properties)
        self._certificates = certificates

    def start(self):
        super().start()
        self.admin = kafka_admin.AdminClient({"bootstrap.servers": self.bootstrap_servers, "log_level": 0})
        for mechanism in kafka_admin.ScramMechanism.SCRAM_SHA_256, kafka_admin.ScramMechanism.SCRAM_SHA_512:
            for user in USERS:
                self.set_password(user, PASSWORD, mechanism)

    def address(self, listener):
        return f"{HOST}:{self.ports[listener]}"

    def login(self, user, password=PASSWORD, mechanism="SCRAM-SHA-512"):
        """A `[kafka]` table."""
        sasl = {"mechanism": mechanism, "username": user, "password": password}
        return {"bootstrap_servers": self.address("SASL"), "tls": {"ca": self._certificates["ca.pem"]}, "sasl": sasl}

    def set_password(self, user, password, mechanism=kafka_admin.ScramMechanism.SCRAM_SHA_512):
        kind = kafka_admin.ScramCredentialInfo(mechanism, 4096)
        change = kafka_admin.UserScramCredentialUpsertion(user, kind, password.encode())
        self.admin.alter_user_scram_credentials([change])[user].result()

    def allow(self, user, rights):
        """`rights` are triples such as ("Read", "Topic", "a"). A name that ends in `*` is a prefix."""
        bindings = [
            kafka_admin.AclBinding(
                _constant(kind),
                name.rstrip("*"),
                "PREFIXED" if name.endswith("*") else "LITERAL",
                f"User:{user}",
                "*",
                _constant(operation),
                "ALLOW",
            )
            for operation, kind, name in rights
        ]
        for created in self.admin.create_acls(bindings).values():
            created.result()
        anything = kafka_admin.AclBindingFilter("ANY", None, "ANY", None, None, "ANY", "ANY")
        wait_for(lambda: set(bindings) <= set(self.admin.describe_acls(anything).result()))


def _constant(name):
    return "".join(f"_{letter}" if letter.isupper() else letter for letter in name).strip("_").upper()
