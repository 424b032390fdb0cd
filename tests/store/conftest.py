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
    if not shutil.which("micromamba"):
        pytest.skip("the S3 server, SeaweedFS, is installed from conda-forge with micromamba, which is not on PATH")
    command = ["micromamba", "create", "-qy", "-p", folder / "env", "--override-channels", "-c", "conda-forge"]
    subprocess.run([*command, "seaweedfs"], check=True, timeout=600)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A SeaweedFS server with the bucket `content`. The environment holds its credentials, and no others."""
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
    one_volume = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # A new master waits 15 s before it makes a second.
    server = Process("SeaweedFS", command, folder / "log", environment=one_volume, directory=folder)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in CREDENTIALS.items():
            patch.setenv(name, value)
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        files = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)

        def is_writable():
            with suppress(OSError):
                files.makedirs("content", exist_ok=True)
                return files.pipe_file("content/ready", b"yes") or True

        server.wait_until(lambda: not is_free(ports["s3.port"]) and is_writable(), 60)
        yield SimpleNamespace(endpoint=endpoint, files=files, pid=server.pid)
    server.kill()
    for port in ports.values():
        for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
            socket.unlink()
