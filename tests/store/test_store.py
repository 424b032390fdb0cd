"""The store and its commands, on a folder and on a real S3 server."""

import hashlib
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner

from inferstream.cli import main
from inferstream.config.loading import load_config
from inferstream.errors import SetupError
from inferstream.store import Damaged, Missing, Store, StoreError, Unreachable
from tests.docs import blocks
from tests.store.kit import path_of, ref

ABC = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # from FIPS 180-2


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    """A store, a way around it to its files, and its command."""
    if request.param == "folder":
        files, root, table = fsspec.filesystem("file", auto_mkdir=True), f"{tmp_path}/my store", 'url = "./my store"'
    else:
        s3, root = request.getfixturevalue("s3"), f"content/{uuid.uuid4().hex}"
        files, table = s3.files, f'url = "s3://{root}/"\nendpoint = "{s3.endpoint}"'
    config = tmp_path / "inferstream.toml"
    config.write_text(f"[store]\n{table}")
    settings = load_config(config).store
    return SimpleNamespace(
        store=Store(settings.url, settings.endpoint),
        files=files,
        root=root,
        spoil=lambda reference, content: files.pipe_file(f"{root}/{reference[7:9]}/{reference[7:]}", content),
        run=lambda *arguments, **options: run(*arguments, "--config", config, **options),
    )


def run(*arguments, **options):
    return CliRunner().invoke(main, ["store", *map(str, arguments)], catch_exceptions=False, **options)


def test_content_comes_back_by_its_hash(place):
    store = place.store
    assert store.entries() == []
    with pytest.raises(Missing):
        store.get(ABC)
    assert store.put(b"abc") == ABC
    for content in b"abc", b"", np.random.default_rng(0).bytes(9 * 2**20):
        reference, size = store.put(content), len(content)
        assert reference == ref(content)
        assert store.get(reference) == store.get(reference, size) == content
        assert store.size(reference) == store.verify("sha256:" + reference[7:].upper()) == size
    assert len(store.entries()) == len(place.files.find(place.root)) == 3


@pytest.mark.parametrize("other", [b"abd", b"ab", b""])
def test_damage_is_found_and_put_mends_it(place, other):
    place.spoil(ABC, other)
    for read in place.store.get, place.store.verify:
        with pytest.raises(Damaged):
            read(ABC)
    assert place.store.get(place.store.put(b"abc")) == b"abc"


@pytest.mark.parametrize(
    "text", ["", "a", ABC[7:], ABC[:-1], ABC + "0", ABC + "\n", "sha256:../" + ABC[10:], "sha256:" + "\u0661" * 64]
)
def test_only_a_hash_becomes_a_path(tmp_path, text):
    for read in Store(tmp_path).get, Store(tmp_path).size, Store(tmp_path).verify:
        with pytest.raises(ValueError, match="not a reference"):
            read(text)


def test_readers_never_see_a_part_of_a_write(tmp_path):
    store, content = Store(tmp_path), bytes(2**21)
    reference = store.put(content)
    with ThreadPoolExecutor(2) as pool:
        writes = [pool.submit(store.put, content) for _ in range(10)]
        while not all(write.done() for write in writes):
            assert store.get(reference) == content
    assert {write.result() for write in writes} == {reference}


def test_a_large_file_is_copied_in_pieces_and_leaves_nothing_if_it_changes(place, tmp_path, monkeypatch):
    monkeypatch.setattr("inferstream.store.content._CHUNK", 2)
    (file := tmp_path / "growing").write_bytes(b"abc")
    assert place.store.get(place.store.put_file(file)) == b"abc"
    file_digest = hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *a: [file_digest(*a), file.write_bytes(b"abcde")][0])
    file.write_bytes(b"abcd")
    with pytest.raises(StoreError, match="changed"):
        place.store.put_file(file)
    assert len(place.files.find(place.root)) == 1


def test_the_examples_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for table in reversed(blocks("store.md", "toml")):
        Path("inferstream.toml").write_text(table)
        load_config()
    Path("scan.npy").write_bytes(b"abc")
    assert run(*blocks("store.md", "console")[0].splitlines()[0].split()[3:]).stdout == ABC + "\n"
    exec(*blocks("store.md", "python"), names := {})
    assert (names["content"], names["store"].get(ABC)) == (b"...", b"abc")


def test_the_commands(place, tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    binary, copy = b"\xff\r\n\0", tmp_path / "copy"
    assert place.run("put", tmp_path / "a", "-", input=binary).stdout.split() == [ABC, ref(binary)]
    assert place.run("get", ref(binary)).stdout_bytes == binary
    assert place.run("get", ABC, "-o", copy).exit_code == 0
    assert place.run("verify").exit_code == 0

    place.spoil(ABC, b"abd")
    refused = place.run("get", ABC, "-o", copy)
    assert (refused.exit_code, copy.read_bytes()) == (1, b"abc")
    assert "does not match its hash" in refused.stderr
    verdicts = place.run("verify", ABC, ref(binary), ref(b"other"))
    assert (verdicts.exit_code, verdicts.stdout.split()[1::2]) == (1, ["damaged", "ok", "missing"])

    place.files.pipe_file(f"{place.root}/ba/notes.txt", b"not ours")
    assert place.run("prune", "--older-than", "1h").stdout == ""
    assert len(place.run("prune", "--older-than", "0s", "--dry-run").stdout.split()) == 2
    assert set(place.run("prune", "--older-than", "0s").stdout.split()) == {ABC, ref(binary)}
    assert place.files.find(place.root) == [f"{place.root}/ba/notes.txt"]


def test_prune_goes_by_the_last_put_and_spares_writes_under_way(tmp_path):
    store, long_ago = Store(tmp_path), (time.time() - 9000,) * 2
    old, renewed = store.put(b"old"), store.put(b"renewed")
    stale, fresh = (path_of(tmp_path, old).with_suffix(f".{uuid.uuid4().hex}.draft") for _ in range(2))
    stale.touch()
    fresh.touch()
    for path in stale, path_of(tmp_path, old), path_of(tmp_path, renewed):
        os.utime(path, long_ago)
    store.put(b"renewed")
    assert [entry.ref for entry in store.prune(60)] == [old]
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {fresh, path_of(tmp_path, renewed)}


def test_a_bucket_that_does_not_exist_holds_nothing(s3):
    with pytest.raises(Missing):
        Store("s3://absent/x", s3.endpoint).size(ABC)


def test_refused_credentials_are_an_outage_and_not_missing_content(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(Unreachable) as caught:
        Store("s3://content/x", s3.endpoint + "/").size(ABC)  # fsspec would reuse the client of the same address.
    assert "wrong-secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("", "names no store"),
        ('url = "ftp://127.0.0.1/x"', "expected a folder or s3://"),
        ('url = "s3://key:secret@bucket"', "AWS_ACCESS_KEY_ID"),
        ('url = "store"', '"./store"'),
        ('image_hosts = ["https://example.com/"]', "takes example.com"),
        ('image_hosts = ["*"]', "takes example.com"),
        ('image_hosts = ["example.com:99999"]', "takes example.com"),
    ],
)
def test_a_wrong_table(tmp_path, table, complaint):
    (tmp_path / "c.toml").write_text(f"[store]\n{table}")
    result = run("verify", "--config", tmp_path / "c.toml")
    assert result.exit_code == 1
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["get", "abc"], "64 hexadecimal digits"),
        (["prune", "--older-than", "7"], "30s"),
        (["verify"], "found no content in"),
    ],
)
def test_a_mistyped_argument_is_explained(tmp_path, arguments, cause):
    result = run(*arguments, "--url", tmp_path / "stoer")
    assert result.exit_code != 0
    assert cause in result.stderr


def test_a_store_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="cannot use the store"):
        Store(tmp_path / "file").put(b"abc")


def test_a_failure_without_words_is_named_and_leaves_no_draft(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", Mock(side_effect=TimeoutError))
    with pytest.raises(Unreachable, match=r": TimeoutError$"):
        Store(tmp_path).put(b"abc")
    assert not list(tmp_path.glob("*/*"))
