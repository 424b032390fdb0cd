import os
from contextlib import ExitStack
from itertools import count

import pytest
from hypothesis import settings

from inferstream.local.kafka import Kafka
from inferstream.local.triton import Triton
from tests.harness import QUICK_GROUPS, Service

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("kafka"), properties=QUICK_GROUPS) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def triton(tmp_path_factory):
    """A server that all tests share, each loading models under names of its own. None may stop it."""
    with Triton(tmp_path_factory.mktemp("models")) as server:
        yield server


def _deployments(kafka, triton, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("services"), count()
    with ExitStack() as services:
        yield lambda cluster=kafka, server=triton, **tables: services.enter_context(
            Service(cluster, server, folder / str(next(numbers)), **tables)
        )


@pytest.fixture
def deploy(kafka, triton, tmp_path_factory):
    """Makes a `Service` from configuration tables. It uses the shared servers unless given a `cluster` or `server`."""
    yield from _deployments(kafka, triton, tmp_path_factory)


@pytest.fixture(scope="module")
def deploy_for_module(kafka, triton, tmp_path_factory):
    yield from _deployments(kafka, triton, tmp_path_factory)
