"""Formats without servers."""

from pathlib import Path

from confluent_kafka import Message

from inferstream.config import parse
from inferstream.schemas.config import Config
from inferstream.streams.routes import source_format

SOURCE = {"topic": "in", "to": "out", "start": "latest", "model": "m", "input": {"x": ["a", "b"]}}


def configure(**tables):
    return parse({"models": {"m": {}}} | tables, Config, Path())


def make_source(tables=(), **settings):
    return source_format(configure(sources={"s": SOURCE | settings}, **dict(tables)), "s")


def record(value, **parts):
    return Message(topic="in", partition=0, offset=5, value=value, **parts)
