"""MLServer's own Kafka server, at its fastest: adaptive batching on, one process, no log line for each request.

Its runtime forwards each batch to Triton with MLServer's own gRPC stubs, which cannot be loaded beside tritonclient's.
"""

import logging
import os

import grpc
import numpy as np
import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.grpc.dataplane_pb2 import ModelInferRequest
from mlserver.grpc.dataplane_pb2_grpc import GRPCInferenceServiceStub
from mlserver.types import InferenceRequest, InferenceResponse


class Forward(MLModel):
    async def load(self) -> bool:
        self.triton = GRPCInferenceServiceStub(grpc.aio.insecure_channel(os.environ["TRITON"]))
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        x = NumpyCodec.decode_input(payload.inputs[0])
        tensor = ModelInferRequest.InferInputTensor(name="x", datatype="FP32", shape=x.shape)
        request = ModelInferRequest(model_name=self.name, inputs=[tensor], raw_input_contents=[x.tobytes()])
        y = np.frombuffer((await self.triton.ModelInfer(request)).raw_output_contents[0], np.float32)
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y.reshape(len(x), -1))])


async def main() -> None:
    settings = Settings(
        debug=False,
        parallel_workers=0,
        host="127.0.0.1",
        http_port=int(os.environ["PORT"]),
        grpc_port=0,
        metrics_endpoint=None,
        kafka_enabled=True,
        kafka_servers=os.environ["BOOTSTRAP"],
        kafka_topic_input=os.environ["REQUESTS"],
        kafka_topic_output=os.environ["REPLIES"],
    )
    server = MLServer(settings)
    logging.disable(logging.INFO)
    batching = {"max_batch_size": int(os.environ["BATCH"]), "max_batch_time": 0.05}
    await server.start([ModelSettings(name=os.environ["MODEL"], implementation=Forward, **batching)])


uvloop.run(main())
