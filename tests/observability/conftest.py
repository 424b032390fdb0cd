from types import SimpleNamespace

import pytest

from tests.harness import Service, load_model, wait_for
from tests.observability.kit import DOUBLE, VECTOR, request

# It quotes its input in its errors, as real models do. A negative number fails one request, and a zero is an outage.
QUOTING = """
x = inputs["x"]
if (x < 0).any():
    return pb.TritonError(f"cannot take {x.tolist()}", pb.TritonError.INVALID_ARG)
if (x == 0).any() and not os.path.exists(folder + "/failed"):
    open(folder + "/failed", "w").close()
    return pb.TritonError(f"no room for {x.tolist()}", pb.TritonError.UNAVAILABLE)
return {"y": x}
"""
FAULTY_CODEC = """
from inferstream.codecs import Codec

class Faulty(Codec):
    Input = dict

    def encode(self, input, params, load):
        raise KeyError(input)

    def decode(self, outputs, context): ...
"""
HANGING_CODEC = """
import pathlib, time
import numpy as np
from inferstream.codecs import Codec, Sample

class Hanging(Codec):
    Input = dict

    def encode(self, input, params, load):
        if not (mark := pathlib.Path(input["mark"])).exists():
            mark.touch()
            time.sleep(3600)
        return Sample({"x": np.ones(2, "f4")})

    def decode(self, outputs, context):
        return "done"
"""


@pytest.fixture(scope="session")
def double(triton):
    """The table of a model that doubles its input."""
    load_model(triton, "observed", *DOUBLE)
    return {"triton_model": "observed"}


@pytest.fixture(scope="package")
def used(kafka, triton, double, tmp_path_factory):
    """A worker that has answered a known set of requests, and is only looked at from then on."""
    load_model(triton, "observed_quoting", *VECTOR, QUOTING)
    folder = tmp_path_factory.mktemp("used")
    (folder / "faulty.py").write_text(FAULTY_CODEC)
    models = {
        "double": double,
        "quoting": {"triton_model": "observed_quoting"},
        "faulty": double | {"codec": "./faulty.py:Faulty"},
        "<i>absent</i>": {},
    }
    with Service(kafka, triton, folder, partitions=2, models=models) as service:
        worker = service.start("--log-format", "json")
        service.ask_all([request("double")] * 40 + [request("double", [1, 2, 3])] * 3)
        service.ask(request("quoting", [0, 424242]))
        service.ask_all([request("quoting", [-1, 424242]), request("faulty", [424242, 1])])
        service.ask_all([request(f"<img src=x onerror=alert(424242)>{number}") for number in range(300)])
        wait_for(lambda: sum(service.committed().values()) == 346)
        yield SimpleNamespace(service=service, worker=worker)


@pytest.fixture
def hanging(deploy, double, tmp_path):
    """A service, and a request on which its codec hangs the first time."""
    (tmp_path / "hanging.py").write_text(HANGING_CODEC)
    models = {"hanging": double | {"codec": f"{tmp_path}/hanging.py:Hanging"}}
    service = deploy(models=models, web={"stuck_after": "3s"}, limits={"drain": "100ms"})
    return service, {"model": "hanging", "input": {"mark": str(tmp_path / "mark")}}
