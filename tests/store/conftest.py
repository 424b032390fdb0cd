import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import s3fs

from inferstream.local.cache import cached
from inferstream.local.process import Process, free_port, is_free

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def install_seaweedfs(folder):
    command = ["micromamba", "create", "-qy", "-p", folder / "env", "--override-channels", "-c", "conda-forge"]
    subprocess.run([*command, "seaweedfs"], check=True, timeout=600)


@pytest.fixture(scope="package", autouse=True)
def seaweedfs(tmp_path_factory):
    """It takes few writes in its first 15 s, so it starts with the first test here, whichever needs it."""
    if not shutil.which("micromamba"):
        yield None
        return
    weed, folder = cached("seaweedfs", install_seaweedfs) / "env/bin/weed", tmp_path_factory.mktemp("s3")
    keys = {"accessKey": CREDENTIALS["AWS_ACCESS_KEY_ID"], "secretKey": CREDENTIALS["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.peers": "none",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.minFreeSpace": 0,
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
    }
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    server = Process("SeaweedFS", command, folder / "log", environment={}, directory=folder)
    yield server, ports["s3.port"]
    server.kill()
    for port in ports.values():
        for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
            socket.unlink()


@pytest.fixture(scope="package")
def s3(seaweedfs):
    """A server with the bucket `content`. The environment holds its credentials, and no others."""
    if seaweedfs is None:
        pytest.skip("the S3 server, SeaweedFS, is installed from conda-forge with micromamba, which is not on PATH")
    server, port = seaweedfs
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in CREDENTIALS.items():
            patch.setenv(name, value)
        endpoint = f"http://127.0.0.1:{port}"
        files = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)

        def is_writable():
            with suppress(OSError):
                files.makedirs("content", exist_ok=True)
                files.pipe_file("content/ready", b"yes")
                return True

        server.wait_until(lambda: not is_free(port) and is_writable(), 60)
        yield SimpleNamespace(endpoint=endpoint, files=files, pid=server.pid)
