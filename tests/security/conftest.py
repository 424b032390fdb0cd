import gc

import pytest

from inferstream.local.triton import Triton
from tests.harness import write_model
from tests.security.kit import KEY_HEADER, TRITON_KEY, Certificates, SecuredKafka

STREAMING = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            response = pb.InferenceResponse([pb.Tensor("y", request.inputs()[0].as_numpy())])
            request.get_response_sender().send(response, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="package")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, certificates):
    with SecuredKafka(tmp_path_factory.mktemp("secured-kafka"), certificates) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def guarded_triton(tmp_path_factory, certificates):
    """It wants a client certificate, and a header with every kind of call."""
    repository = tmp_path_factory.mktemp("guarded-models")
    tensors = {"x": ("FP32", [-1])}, {"y": ("FP32", [-1])}
    write_model(repository, "double", *tensors, 'return {"y": inputs["x"] * 2}')
    write_model(repository, "stream", *tensors, STREAMING, config="model_transaction_policy { decoupled: true }")
    calls = "health,metadata,inference,shared-memory,model-config,model-repository"
    arguments = [
        *certificates.for_triton(),
        "--grpc-use-ssl-mutual=true",
        f"--grpc-restricted-protocol={calls}:{KEY_HEADER.removeprefix('triton-grpc-protocol-')}={TRITON_KEY}",
    ]
    with Triton(repository, arguments=arguments) as server:
        server.settings = {"url": server.url, "tls": certificates.of("client"), "headers": {KEY_HEADER: TRITON_KEY}}
        yield server


@pytest.fixture(autouse=True)
def no_leftover_clients():
    """A client that an exception keeps alive would go on knocking, many times a second."""
    yield
    gc.collect(1)
