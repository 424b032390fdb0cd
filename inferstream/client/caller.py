"""All that the blocking and the asyncio client share: everything but the waiting."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from msgspec.structs import replace

from inferstream.client.errors import InferenceError, InvalidInput, MalformedRequest, NotFound, TooLarge, TransportError
from inferstream.client.inputs import Item, Ref, as_file, by_reference, is_slow, wire_input
from inferstream.client.replies import CUSTOM, ModelInfo
from inferstream.client.transport import Call, Transport, WouldBlock, log
from inferstream.config.loading import load_config
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.schemas.encoding import ENCODE

if TYPE_CHECKING:
    from inferstream.client.over_http import HttpTransport
    from inferstream.store import Store

_CONFIG_FILE = Path("inferstream.toml")
_USUAL: Any = object()


class Settings(TypedDict, total=False):
    """Each replaces what the configuration says."""

    bootstrap_servers: str | list[str]
    requests: str
    """The request topic."""
    replies: str
    """The worker's default reply topic."""
    reply_to: str
    """Another topic for this client's replies. It must exist and match the worker's `topics.allowed_replies`."""
    store: str | Path
    url: str
    """A worker's HTTP address, to call instead of Kafka."""
    token: str
    timeout: float | None
    """Seconds that a call may take; 30 by default."""


class Options(TypedDict, total=False):
    params: Mapping[str, Any] | None
    version: str | int | None
    timeout: float | None
    """Seconds, or None to wait for ever. It becomes the request's deadline."""
    id: str | int | None
    key: str | bytes | None
    """Requests with the same key and model are answered in order."""
    meta: Any
    headers: Mapping[str, str | bytes] | None
    task: str | None
    """The model's task, for a client whose configuration does not say."""


class Caller:
    """With `block=False`, a method raises `WouldBlock` rather than wait or do I/O, and has then done nothing."""

    def __init__(self, config: Config | str | Path | None, settings: Settings) -> None:
        if strangers := settings.keys() - Settings.__annotations__:
            raise TypeError(f"unexpected argument {strangers.pop()!r}")
        idle = {"bootstrap_servers", "requests", "replies"} if "url" in settings else {"token"}
        if strangers := {name for name, value in settings.items() if value and name in idle}:
            raise SetupError(f"`{min(strangers)}` does nothing {'with' if 'url' in settings else 'without'} `url`")
        self.config = config = _configure(config, settings)
        self.timeout = settings.get("timeout", 30)
        self._reply_to = settings.get("reply_to")
        self._http: HttpTransport | None = None
        models = {alias: model for name, model in config.models.items() for alias in (name, f"sha256:{model.sha256}")}
        self._tasks = {alias: CUSTOM if model.codec else model.task for alias, model in models.items()}
        self._image_models = {alias for alias, model in models.items() if model.image and not model.tokenizer}
        self._publish_error: InferenceError | None = None
        self.transport: Transport
        if "url" in settings:
            from inferstream.client import over_http

            if self._reply_to:
                raise SetupError("over HTTP a reply comes back to its caller; leave out `reply_to`")
            token = settings.get("token", config.web.token)
            self.transport = self._http = over_http.HttpTransport(settings["url"], token, config.limits.record)
        else:
            from inferstream.client.over_kafka import KafkaTransport

            self.transport = KafkaTransport(config, self._reply_to)
        if config.store.url:
            self.transport.load = self._load

    def start(
        self,
        deliver: Callable[[Any], None],
        model: str,
        input: Any,
        block: bool = True,
        /,
        *,
        params: Mapping[str, Any] | None = None,
        version: str | int | None = None,
        timeout: float | None = _USUAL,
        id: str | int | None = None,
        key: str | bytes | None = None,
        meta: Any = None,
        headers: Mapping[str, str | bytes] | None = None,
        task: str | None = None,
        _streams: bool = False,
        _publishes_for: str | None = None,
        **strangers: Any,
    ) -> Call:
        """Sends a request. If a reply is awaited, any failure but a `SetupError` goes to `deliver`."""
        if strangers:
            raise TypeError(f"unexpected argument {strangers.popitem()[0]!r}; a task's options go in `params={{...}}`")
        if type(input) is Item:
            id = id if input.id is None else input.id
            meta = meta if input.meta is None else input.meta
            key = key if input.key is None else input.key
            params, input = input.params or params, input.input
        transport, awaits_reply = self.transport, _publishes_for is None
        limit = transport.prepare(model, awaits_reply=awaits_reply, block=block)
        if not block and is_slow(input):
            raise WouldBlock
        if timeout is _USUAL:
            timeout = self.timeout if awaits_reply else None
        if isinstance(timeout, str | timedelta):
            raise TypeError(f"`timeout` is a number of seconds, not {timeout!r}")
        task = task or self._tasks.get(model) or ("text_generation" if _streams else None)
        call = Call(deliver, model, task, id, meta, timeout, _streams, transport.new_token(), time.monotonic())
        if _streams and not self._http:
            params = {**(params or {}), "stream": True}
        request = {
            "model": model,
            "id": id,
            "version": version,
            "params": params and dict(params),
            "reply_to": _publishes_for or self._reply_to,
            "deadline_ms": None if timeout is None else int((time.time() + timeout) * 1000),
            "meta": meta,
        }
        key = None if key is None else _as_bytes("a key", key)
        pairs = [(name, _as_bytes("a header", value)) for name, value in headers.items()] if headers else []
        limit -= len(key or b"") + (sum(10 + len(name.encode()) + len(v) for name, v in pairs) if pairs else 0)
        try:
            value = self._encode({name: v for name, v in request.items() if v is not None}, input, task, limit, block)
            call.size = len(value)
            transport.admit(call, block=block)
            if awaits_reply:
                transport.expect(call)
                transport.send(call, value, key, pairs)
            else:
                transport.publish(call, value, key, pairs)
        except InferenceError as error:
            if not awaits_reply:
                call.blame(error)
                raise
            transport.fail(call, error)
        return call

    def publish(self, model: str, input: Any, block: bool, reply_to: str | None, options: Options) -> None:
        self.start(self._note_unpublished, model, input, block, _publishes_for=reply_to or "", **options)

    def flush(self) -> None:
        self.transport.flush()
        error, self._publish_error = self._publish_error, None
        if error:
            raise error

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self.transport.close()

    def put(self, content: Any) -> Ref:
        file = as_file(content)
        with _store_errors():
            return Ref.of(self._http.upload(file) if self._http else self._store.put(file), file)

    def verify_input(self, ref: str) -> int:
        if self._http:
            return self._http.verify_input(ref)
        with _store_errors():
            return self._store.verify(str(ref))

    def verify_model(self, model: str) -> ModelInfo:
        if not self._http:
            raise SetupError("`verify_model` asks a worker directly; make the client with `url=`")
        return self._http.verify_model(model)

    def _encode(self, request: dict[str, Any], input: Any, task: str | None, limit: int, block: bool) -> bytes:
        try:
            request["input"] = wire_input(input, task, request["model"] in self._image_models)
            value = ENCODE[False](request)
            if len(value) > limit and self.config.store.url:
                if not block:
                    raise WouldBlock
                request["input"] = by_reference(request["input"], self._put)
                value = ENCODE[False](request)
        except InferenceError:
            raise
        except OSError as error:
            raise InvalidInput(f"cannot read {error.filename}: {error.strerror}") from error
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise InvalidInput(str(error)) from error
        if len(value) > limit:
            remedy = "" if self.config.store.url or self._http else "; configure a [store] for inputs this large"
            raise TooLarge(f"the request has {len(value)} bytes, and at most {limit} can be sent{remedy}")
        return value

    def _note_unpublished(self, error: InferenceError) -> None:
        log.error("The request %r to %s was not published: %s", error.id, error.model, error)
        self._publish_error = self._publish_error or error

    @cached_property
    def _store(self) -> "Store":
        from inferstream.store import Store

        if not self.config.store.url:
            raise SetupError("there is no store; set `url` under [store], or pass `store=`")
        return Store(self.config.store.url, self.config.store.endpoint)

    def _put(self, content: bytes) -> str:
        with _store_errors():
            return self._store.put(content)

    def _load(self, ref: str) -> bytes:
        with _store_errors():
            return self._store.get(ref)


def _as_bytes(what: str, value: object) -> bytes:
    if not isinstance(value, str | bytes | bytearray):
        raise TypeError(f"{what} is text or bytes, not {type(value).__name__}")
    return value.encode() if isinstance(value, str) else bytes(value)


@contextmanager
def _store_errors() -> Iterator[None]:
    from inferstream.store import Damaged, Missing, StoreError

    try:
        yield
    except (Missing, Damaged) as error:
        raise NotFound(str(error)) from error
    except StoreError as error:
        raise TransportError(str(error)) from error
    except ValueError as error:
        raise MalformedRequest(str(error)) from error


def _configure(config: Config | str | Path | None, settings: Settings) -> Config:
    if config is None and not settings.keys() & {"bootstrap_servers", "url"}:
        if not _CONFIG_FILE.exists():
            raise SetupError(f"there is no {_CONFIG_FILE} here; pass its path, `bootstrap_servers=` or `url=`")
        config = _CONFIG_FILE
    if isinstance(config, str) and re.search(r"^https?://|:\d+$", config):
        raise SetupError("the first argument is a configuration; pass an address as `bootstrap_servers=` or `url=`")
    config = load_config(config) if isinstance(config, str | Path) else config or Config()
    kafka, topics, store = config.kafka, config.topics, config.store
    if servers := settings.get("bootstrap_servers"):
        kafka = replace(kafka, bootstrap_servers=[servers] if isinstance(servers, str) else list(servers))
    if "requests" in settings:
        topics = replace(topics, requests=[settings["requests"]])
    if "replies" in settings:
        topics = replace(topics, replies=settings["replies"])
    if "store" in settings:
        place = str(settings["store"])
        endpoint = store.endpoint if place.startswith("s3://") else None
        store = replace(store, url=place if "://" in place else str(Path(place).absolute()), endpoint=endpoint)
    return replace(config, kafka=kafka, topics=topics, store=store)
