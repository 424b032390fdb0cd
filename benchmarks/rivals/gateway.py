"""The usual HTTP front for Triton: aiohttp, and one call for each request."""

import os

import msgpack
import numpy as np
import tritonclient.grpc.aio as triton
from aiohttp import web
from work import MODEL, TRITON, reply, tensor


async def application() -> web.Application:
    client = triton.InferenceServerClient(TRITON)

    async def infer(call: web.Request) -> web.Response:
        request = msgpack.unpackb(await call.read())
        x = np.frombuffer(request["input"]["x"]["data"], np.float32)[None]
        y = (await client.infer(MODEL, [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)])).as_numpy("y")
        return web.Response(body=msgpack.packb(reply(request, {"y": tensor(y.tobytes())})))

    async def ready(call: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/v1/infer", infer), web.get("/readyz", ready)])
    return app


web.run_app(application(), host="127.0.0.1", port=int(os.environ["PORT"]), access_log=None)
