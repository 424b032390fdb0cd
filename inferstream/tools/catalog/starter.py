"""A first configuration, from what a Triton serves.

Shapes do not tell what a model means or how it was trained. So a model gets the task `tensor`, which is always right,
and each other task that fits it is offered in comments.
"""

import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from inferstream.codecs.fitting import Fit, fitting_codecs
from inferstream.config.loading import inline_toml, toml_key
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.schemas.signature import Signature
from inferstream.triton.control import Control

_TO_FILL_IN = {
    "image": '{ resize = "" }  # stretch, crop or letterbox, and `mean` and `std`, as in training; see docs/images.md',
    "tokenizer": '""  # the folder of its tokenizer.json',
    "labels": '""  # a file with one a line',
    "blank": '""  # first or last',
    "activation": '""  # softmax, sigmoid or none',
    "pooling": '""  # mean, cls, max or last',
}

_HEAD = """\
# docs/configuration.md describes every key. `inferstream doctor` checks this file against the servers.

[kafka]
bootstrap_servers = {servers}
# Workers that share a group share the requests. Another group on the same topics answers them all again.
group = {group}
# delivery = "exactly_once"
# tls = true
# sasl = {{ mechanism = "SCRAM-SHA-512", username = "", password = {{ env = "KAFKA_PASSWORD" }} }}

[topics]
requests = {requests}
replies = {replies}
dead_letters = {dead_letters}
# create = true  # Has the worker create those that are missing.

[triton]
url = {url}
"""


class Starter(NamedTuple):
    text: str
    models: list[str]


def draft(config: Config, project: str) -> Starter:
    """`config` says where the servers are. Its credentials are used, but not written."""
    url = config.triton.url[0]
    with Control(url, config.triton) as control:
        index = control.index()
        latest = {state.name: state.version or 0 for state in index if state.state == "READY"}
        tables = {name: list(_table(name, control.signature(name, version))) for name, version in latest.items()}
    if not tables:
        raise SetupError(f"Triton at {url} has no model loaded; load one, or write one with `inferstream engine build`")
    slug = re.sub(r"[^a-z0-9]+", "-", project.lower()).strip("-")[:40]
    values = {
        "servers": config.kafka.servers,
        "group": "-".join(dict.fromkeys(filter(None, ["inferstream", slug, secrets.token_hex(3)]))),
        "requests": config.topics.requests,
        "replies": config.topics.replies,
        "dead_letters": config.topics.dead_letters,
        "url": config.triton.url,
    }
    lines = _HEAD.format(**{key: _value(value) for key, value in values.items()}).splitlines()
    for table in tables.values():
        lines += ["", *table]
    for name in sorted({state.name for state in index} - latest.keys()):
        lines += ["", _comment(f"{_header(name)}  # Triton has it, but not loaded.")]
    return Starter("\n".join(lines) + "\n", list(tables))


def _table(name: str, signature: Signature) -> Iterator[str]:
    fits = fitting_codecs(signature)
    others = [fit for fit in fits if fit.task != "tensor"]
    yield _comment(
        f"{signature}, " + (f"up to {signature.max_batch} rows a batch" if signature.max_batch else "unbatched")
    )
    if len(others) < len(fits):
        yield _header(name)
        if others:
            yield "# It takes and returns tensors. If it is one of these, fill that in:"
    else:
        yield _comment(_header(name))
        yield "# It cannot be served as tensors." + (" Choose its task:" if others else " It needs a `codec`.")
    for number, fit in enumerate(others):
        yield from ["#"] * bool(number) + list(map(_comment, _offer(fit)))


def _offer(fit: Fit) -> Iterator[str]:
    yield f"task = {_value(fit.task)}"
    if fit.head:
        yield f"head = {_value(fit.head)}"
    for key in fit.needs:
        yield f"{key} = " + _TO_FILL_IN.get(key, '""')


def _header(name: str) -> str:
    return f"[models.{toml_key(name)}]"


def _value(value: object) -> str:
    return inline_toml(value[0] if isinstance(value, list) and len(value) == 1 else value)


def _comment(text: str) -> str:
    """Names come from the server, and must not end the comment."""
    return "# " + "".join(letter if letter.isprintable() else "?" for letter in text)
