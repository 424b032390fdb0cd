"""Inference over HTTP, through the same lanes as Kafka's requests."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, TypeVar, cast

from aiohttp import web

from inferstream.errors import SetupError
from inferstream.formats.native import Failures, NativeFormat
from inferstream.formats.peers.cortex_http import CortexFormat
from inferstream.formats.records import REQUEST_OVERHEAD, Records
from inferstream.schemas.batch import Headers, Outcome, Outcomes, Requests, Row
from inferstream.schemas.columns import where
from inferstream.schemas.encoding import ENCODE, encoding_output
from inferstream.schemas.footprint import check_output_size
from inferstream.schemas.messages import Failure, Rejected
from inferstream.schemas.signature import Signature
from inferstream.store import Damaged, Missing, Store, StoreError
from inferstream.store.threads import DaemonThreads
from inferstream.streams.worker import Worker
from inferstream.telemetry import metrics
from inferstream.triton.errors import TritonError
from inferstream.web.calls import OVERLOADED, Calls, Overloaded, may_be_large, unavailable
from inferstream.web.guard import Guard
from inferstream.web.responses import PIECE, Responses
from inferstream.web.together import Together

T = TypeVar("T")
Handler = Callable[[web.Request], Awaitable[web.Response]]

_STATUS = {
    "malformed_request": 400,
    "reply_topic_refused": 400,
    "unknown_model": 404,
    "not_found": 404,
    "too_large": 413,
    "invalid_input": 422,
    "inference_failed": 500,
    "invalid_output": 502,
    "model_unavailable": 503,
    "deadline_exceeded": 504,
}
_HEADERS = {"Content-Type": "application/msgpack"}, {"Content-Type": "application/json"}
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_TRACE_HEADERS = ("traceparent", "tracestate")
_CALL_OVERHEAD = 8000 + REQUEST_OVERHEAD
"""With the bytes that aiohttp holds for a connection and its request."""
_THREADS = 8


async def _turned_off(request: web.Request) -> web.Response:
    return web.Response(status=404, text="set `infer = true` under [web] to call models over HTTP")


def add_routes(application: web.Application, worker: Worker) -> None:
    """Adds the routes under /v1 if `web.infer` asks for them. Raises `SetupError` if they would be open to all."""
    if not worker.config.web.infer:
        application.router.add_route("*", "/v1/{path:.*}", _turned_off)
        return
    guard, api = Guard(worker.config.web), _Api(worker)

    def guarded(handler: Handler) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def handle(request: web.Request) -> web.StreamResponse:
            if refusal := guard.refusal(request):
                return _error(Failure("malformed_request", refusal[1]), refusal[0])
            try:
                return await api.responses.write(request, await handler(request))
            except Rejected as rejection:
                return _error(rejection.failure, _status(rejection.failure))

        return handle

    application.add_routes(
        [
            web.post("/v1/infer", guarded(api.infer)),
            web.post("/v1/cortex", guarded(api.cortex)),
            web.get("/v1/models/{model:.+}", guarded(api.verify_model)),
            web.get("/v1/content/{ref:.+}", guarded(api.verify_content)),
            web.post("/v1/content", guarded(api.put_content)),
        ]
    )
    application.on_shutdown.append(api.calls.stop)


class _HttpFormat(NativeFormat):
    def _route(self, requests: Requests, records: Records, failures: Failures) -> Requests:
        for row in where(topic is not None for topic in requests.reply_topics):
            message = "over HTTP the reply is the response; leave out `reply_to`"
            failures.setdefault(row, Failure("reply_topic_refused", message))
        return requests


class _Api:
    def __init__(self, worker: Worker) -> None:
        self._config, self._pipeline = worker.config, worker.pipeline
        self.responses = Responses(worker.pipeline, worker.config.web.wait)
        self.calls = Calls(worker.config, worker.pipeline, self.responses)
        self._native, self._cortex = _HttpFormat(worker.config), CortexFormat(worker.config)
        self._read, self._write = Together(self._read_all), Together(self._write_all)
        self._numbers = count(1)
        self._answered: list[Outcome] = []
        self._triton_threads, self._store_threads = DaemonThreads(_THREADS, "web"), DaemonThreads(_THREADS, "web")
        self._uploading = 0
        """The bytes that wait for the store."""

    async def infer(self, http: web.Request) -> web.Response:
        request = self._blank(http)
        try:
            request.input = await self.calls.body(http)
            # A large one is not left to wait, since it is not yet on the budget.
            is_large = len(request.input) > PIECE
            outcome = self._read_all([request])[0] if is_large else await self._read(request)
            request = outcome.request
            if not outcome.failure:
                outcome = await self.calls.run(request, http)
            if not outcome.failure:
                result = self._write_all([outcome])[0] if may_be_large(outcome) else await self._write(outcome)
                self._count(outcome)
                return web.Response(body=result, headers=_HEADERS[request.is_json])
            failure = outcome.failure
        except Rejected as rejection:
            failure = rejection.failure
        self._count(Outcome(request, failure=failure))
        event = next(reply.value for reply in self._native.error(request, failure) if self.responses.takes(reply.value))
        return _respond(event, _status(failure), request.is_json)

    async def cortex(self, http: web.Request) -> web.Response:
        """The status is 200 whatever the outcome: its clients read no other response."""
        request = self._blank(http)
        try:
            request.name, content = self._cortex.read(await self.calls.body(http, copies=3))
            request.model = model = self._native.resolve(request.name)
            request.input = self._cortex.input(model, content, partial(self._signature, model))
            request.is_json, request.size = False, request.size + len(content)
            outcome = await self.calls.run(request, http)
            with encoding_output():
                check_output_size(outcome.output, False, self._config.limits)
                result = self._admitted(self._cortex.result(outcome))
        except Rejected as rejection:
            outcome = Outcome(request, failure=rejection.failure)
            result = self._cortex.result(outcome)
        self._count(outcome)
        return _respond(result)

    async def verify_model(self, request: web.Request) -> web.Response:
        model = self._native.resolve(request.match_info["model"])
        table, lane = self._config.models[model], self._pipeline.lanes[model]
        problem = lane.problem
        for replica in [replica for replica in lane.replicas if not replica.problem]:
            try:
                version, recorded = await self._in_thread(self._triton_threads, replica.identify)
            except (TritonError, SetupError) as error:
                problem = str(error)
                continue
            digest = recorded or table.sha256
            facts = {"model": model, "version": version, "task": table.task}
            return _json(facts | {"sha256": digest and f"sha256:{digest}", "confirmed": bool(recorded)})
        raise unavailable(model, problem or "it has just gone down")

    async def verify_content(self, request: web.Request) -> web.Response:
        ref = request.match_info["ref"]
        return _json({"ref": ref.lower(), "size": await self._use_store(Store.verify, ref)})

    async def put_content(self, request: web.Request) -> web.Response:
        if request.content_type == "multipart/form-data":  # The form itself would be stored, under another hash.
            raise Rejected("malformed_request", "send the file itself as the body, not a form: --data-binary @FILE")
        content = await self.calls.body(request)
        if self._uploading > self._pipeline.budget.requests.size // 4:
            raise Overloaded
        self._uploading += len(content)
        try:
            return _json({"ref": await self._use_store(Store.put, content), "size": len(content)})
        finally:
            self._uploading -= len(content)

    async def _use_store(self, method: Callable[[Store, Any], T], argument: Any) -> T:
        if not (store := self._pipeline.store):
            raise Rejected("not_found", "the worker has no `store.url`")
        try:
            return await self._in_thread(self._store_threads, partial(method, store, argument))
        except ValueError as error:
            raise Rejected("malformed_request", str(error)) from None
        except (Missing, Damaged) as error:
            raise Rejected("not_found", str(error), retryable=True) from None
        except StoreError:
            raise Rejected("model_unavailable", "the worker cannot use its store", retryable=True) from None

    async def _in_thread(self, threads: DaemonThreads, call: Callable[[], T]) -> T:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(threads.submit(call)), self._config.web.wait)
        except TimeoutError:
            raise Rejected("model_unavailable", f"no answer within {self._config.web.wait}", retryable=True) from None

    def _signature(self, model: str) -> Signature:
        lane = self._pipeline.lanes[model]
        if not (replica := next((replica for replica in lane.replicas if not replica.problem), None)):
            raise unavailable(model, lane.problem or "it has just gone down")
        return replica.codec.model

    def _blank(self, http: web.Request) -> Row:
        traces: Headers | None = None
        if _TRACE_HEADERS[0] in http.headers:
            names = [name for name in _TRACE_HEADERS if name in http.headers]
            traces = [(name, http.headers[name].encode(errors="replace")) for name in names]
        return Row(f"http:{next(self._numbers)}", headers=traces, size=_CALL_OVERHEAD)

    def _read_all(self, blanks: Sequence[Row]) -> list[Outcome]:
        """Each of `blanks` has a call's body as its input. An outcome has only the request, and any failure."""
        bodies, nothing = [cast(bytes, blank.input) for blank in blanks], [None] * len(blanks)
        sizes = [blank.size + len(body) for blank, body in zip(blanks, bodies, strict=True)]
        headers, ids = [blank.headers for blank in blanks], [blank.id for blank in blanks]
        requests, failures = self._native.read(Records(nothing, bodies, nothing, headers, sizes, ids=ids))
        return [Outcome(request, failure=failures.get(row)) for row, request in enumerate(requests)]

    def _write_all(self, outcomes: Sequence[Outcome]) -> list[bytes | None]:
        return list(map(self._admitted, self._native.results(Outcomes.of(outcomes)).values))

    def _admitted(self, body: bytes | None) -> bytes | None:
        if not self.responses.takes(body):
            raise Overloaded
        return body

    def _count(self, outcome: Outcome) -> None:
        """Metrics are updated once for all the calls that end in one turn of the event loop."""
        if not self._answered:
            asyncio.get_running_loop().call_soon(self._report)
        self._answered.append(outcome)

    def _report(self) -> None:
        outcomes, self._answered = self._answered, []
        metrics.answered(Outcomes.of(outcomes))


def _status(failure: Failure) -> int:
    return 429 if failure is OVERLOADED else _STATUS.get(failure.code, 422)  # A codec may have its own.


def _respond(body: bytes | None, status: int = 200, is_json: bool = True) -> web.Response:
    return web.Response(body=body, status=status, headers=_HEADERS[is_json] | _ADVICE.get(status, {}))


def _json(value: Any, status: int = 200) -> web.Response:
    return _respond(ENCODE[True](value), status)


def _error(failure: Failure, status: int) -> web.Response:
    return _json({"status": "error", "error": failure}, status)
