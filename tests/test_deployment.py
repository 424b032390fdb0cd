"""What the deployment files must say for the images that they run."""

from pathlib import PurePosixPath

import yaml

from tests.docs import ROOT


def service(name):
    return yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"][name]


def test_each_published_port_of_triton_listens_beyond_loopback():
    triton = service("triton")
    flags = dict(argument.split("=") for argument in triton["command"][1:])
    http = flags.get("--http-address", "0.0.0.0")
    addresses = {"8000": http, "8001": flags.get("--grpc-address", "0.0.0.0")}
    addresses["8002"] = flags.get("--metrics-address", http)
    assert {addresses[port.rpartition(":")[2]] for port in triton["ports"]} == {"0.0.0.0"}


def test_the_builder_keeps_nvidias_entrypoint():
    assert service("builder")["entrypoint"][:2] == ["/opt/nvidia/nvidia_entrypoint.sh", "inferstream"]


def test_the_pod_can_write_what_it_downloads_from_the_hub():
    documents = yaml.safe_load_all((ROOT / "deploy/kubernetes/inferstream.yml").read_text())
    [[worker]] = [d["spec"]["template"]["spec"]["containers"] for d in documents if d["kind"] == "Deployment"]
    [home] = [PurePosixPath(variable["value"]) for variable in worker["env"] if variable["name"] == "HF_HOME"]
    assert any(home.is_relative_to(mount["mountPath"]) for mount in worker["volumeMounts"] if not mount.get("readOnly"))
