"""Formats without servers."""

from pathlib import Path

from confluent_kafka import Message

from inferstream.config.loading import parse
from inferstream.config.tables import Config
from inferstream.formats.records import Records
from inferstream.schemas.batch import Outcome
from inferstream.streams.routes import source_format

SOURCE = {"topic": "in", "to": "out", "start": "latest", "model": "m", "input": {"x": ["a", "b"]}}


def configure(**tables):
    return parse({"models": {"m": {}}} | tables, Config, Path())


def make_source(tables=(), **settings):
    return source_format(configure(sources={"s": SOURCE | settings}, **dict(tables)), "s")


def record(value, **parts):
    return Message(topic="in", partition=0, offset=5, value=value, **parts)


def read_all(format, values):
    """An outcome for each request that `format` finds, with its failure if it has one."""
    requests, settled = format.read(Records.of(list(map(record, values))))
    return [Outcome(request, failure=settled.get(row)) for row, request in enumerate(requests)]
